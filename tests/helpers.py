import io
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import visualgen as vg
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.execution.devices import this_cpu
from visualgen.execution.plan import plan_execution

ROOT = Path(__file__).parent.parent
INT8 = ROOT / "configs/int8-attention.yaml"
FIRST_FRAME = ROOT / "assets/images/red_car.png"
IMAGE = {"output_type": "image"}
QUICK = {"compilation_config": {"skip_warmup": True}}


def file_bytes(image, format="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, format, **options)
    return buffer.getvalue()


def copy_model(name, folder):
    return Path(shutil.copytree(vg.checkpoint_path(name), folder / name))


def plan_on_cpu(model, config=None):
    return plan_execution(vg.VisualGenArgs.from_dict(config or {}), open_checkpoint(model), this_cpu())


def edit_json(path, **changes):
    """A value of ... removes the key."""
    document = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in document.items() if value is not ...}))


def run_cli(*arguments, cwd=None, flags=()):
    command = [sys.executable, *flags, "-m", "visualgen", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def write_lists(folder, custom=(), exact=(), allowed=()):
    """Word lists in NVIDIA's layout, under folder/blocklist."""
    for name, entries in (("custom", custom), ("exact_match", exact), ("whitelist", allowed)):
        (folder / "blocklist" / name).mkdir(parents=True, exist_ok=True)
        (folder / "blocklist" / name / "words").write_text("".join(f"{entry}\n" for entry in entries))
    return folder


def levels_apart(a, b):
    return np.abs(np.asarray(a, dtype=int) - np.asarray(b, dtype=int)).max()
