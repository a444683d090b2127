"""Peak memory, each case in a new process: of loading 4 GB in each format, and of decoding longer and longer clips.

python -m benchmarks.memory. It needs Linux, 5 GB of disk and 14 GB of memory.
"""

import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import Cosmos3OmniTransformer

import visualgen as vg
from visualgen.config.quantization import BYTES_PER_WEIGHT
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
from visualgen.models.vae import Autoencoder
from visualgen.notebook.attention import pipeline_of
from visualgen.pocket.random_model import save_random_model

MODEL = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 6}  # a sixth of Nano


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def start_watching() -> int:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    return resident("VmRSS")


def save(folder: Path) -> None:
    save_random_model(folder, distilled=True, max_shard_size="2GB", **MODEL)


def load(folder: Path, algo: str) -> None:
    idle = start_watching()
    config = {"quant_config": {"quant_algo": algo}, "compilation_config": {"skip_warmup": True}}
    pipeline = pipeline_of(vg.VisualGen(folder, config, device="cpu"))
    assert isinstance(pipeline, Cosmos3Pipeline)
    peak, held = resident("VmHWM") - idle, sum(each.nbytes for each in pipeline.transformer.state_dict().values())
    nominal = BYTES_PER_WEIGHT[algo] * count_weights()
    print(f"{algo:26} holds {held / 1e9:.2f} GB, {held / nominal:.3f} of nominal; peak {(peak - held) / 1e9:+.2f} GB")


def count_weights() -> int:
    with torch.device("meta"):
        return sum(each.numel() for each in Cosmos3OmniTransformer(**MODEL).layers.parameters())


def decode(frames: int) -> None:
    vae = Autoencoder(vg.checkpoint_path("pocket") / "vae", "cpu", torch.float32)
    latents, idle = torch.randn(1, 16, 1 + frames // 4, 32, 48), start_watching()
    pixels = vae.decode(latents).nbytes
    beyond = resident("VmHWM") - idle - pixels
    print(f"{frames:3} frames of 384x256: {pixels / 1e6:3.0f} MB of pixels; peak {beyond / 1e6:+.0f} MB")


def apart(job: Callable[..., None], *arguments: Any) -> None:
    process = multiprocessing.get_context("spawn").Process(target=job, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


if __name__ == "__main__":
    for count in (17, 65, 177):
        apart(decode, count)
    with tempfile.TemporaryDirectory(prefix="visualgen-") as name:
        apart(save, folder := Path(name))
        print(f"{sum(file.stat().st_size for file in folder.glob('transformer/*')) / 1e9:.2f} GB on disk")
        for algo in BYTES_PER_WEIGHT:
            apart(load, folder, algo)
