"""Writes a data set's folder as a batch would leave it, with no server."""

import hashlib
import json

import numpy as np

from visualgen.dataset.entries import InputFile, ManifestEntry, ModelIdentity, to_json_lines
from visualgen.dataset.whole import measure_whole
from visualgen.media.formats import STILLS, encode
from visualgen.request.receipt import blank_receipt

MODEL = ModelIdentity(name="pocket-4step", fingerprint="e0df1c5c")
RUNTIME = {"device": "cpu", "dtype": "float32", "config": {}, "emulate": False, "config_notes": [], "fast": None}


def squares(seed, count=5):
    """Coloured squares that only the seed decides, as uint8 (count, 64, 96, 3)."""
    return np.random.default_rng(seed).integers(256, size=(count, 4, 6, 3), dtype=np.uint8).repeat(16, 1).repeat(16, 2)


def put_input(folder, data, suffix):
    sha256 = hashlib.sha256(data).hexdigest()
    source = InputFile(path=f"/elsewhere/input{suffix}", sha256=sha256, copied_to=f"inputs/{sha256[:16]}{suffix}")
    (folder / "inputs").mkdir(parents=True, exist_ok=True)
    (folder / source.copied_to).write_bytes(data)
    return source


def done_entry(folder, row, frames=None, *, format="mp4", frame_rate=12, actions=None, prompt="a car", **fields):
    """Write one row's files, and return its entry. `fields` replace any of the entry's."""
    is_still = format in STILLS
    if frames is None:
        frames = squares(row, 1 if is_still else 5)
    key = fields.pop("key", hashlib.sha256(f"{row} {prompt!r}".encode()).hexdigest()[:12])
    receipt = blank_receipt() | {"request": {"prompt": prompt, "seed": row}, "runtime": RUNTIME, "flags": []}
    data = encode(frames, format, None if is_still else frame_rate)
    (folder / "files").mkdir(parents=True, exist_ok=True)
    file = f"files/row-{key}.{format}"
    (folder / file).write_bytes(data)
    made = {"mode": "image" if is_still else "video", "shape": measure_whole(data, format)}
    if actions is not None:
        receipt["units"] = {"units": "physical", "domain": "pusht", "poses": None, "scaling": None}
        made |= {"mode": "forward_dynamics", "actions_file": f"{file}.actions.json"}
        document = {"units": "physical", "domain": "pusht", "action": np.asarray(actions).tolist()}
        (folder / made["actions_file"]).write_text(json.dumps(document))
    row_part = {"row": row, "line": row + 1, "key": key, "prompt": prompt, "seed": row, "image": None, "labels": {}}
    result = {"status": "done", "file": file, "bytes": len(data), "flags": [], "model": MODEL, "receipt": receipt}
    return ManifestEntry(**row_part | result | made | {"request": {"format": format}} | fields)


def write_manifest(folder, entries):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "manifest.jsonl").write_bytes(to_json_lines(entries))
    return folder
