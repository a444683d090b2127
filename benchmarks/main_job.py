"""NVIDIA's image-to-video sample through our server, against stock diffusers, on random weights of Nano's width.

python -m benchmarks.main_job --assets FOLDER, where FOLDER holds humanoid_robot.json and humanoid_robot.jpg from
NVIDIA/cosmos. It needs 3 GB of disk and 9 GB of memory, and exits with 1 if a bound is missed.
docs/reference/models.md gives the method and the figures.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import Cosmos3DistilledModularPipeline
from PIL import Image
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import visualgen as vg
from visualgen.client.results import Clip
from visualgen.files import parse_yaml
from visualgen.media.compare import psnr, sheet
from visualgen.pocket.export import save_checkpoint
from visualgen.pocket.random_model import published_vae, random_transformer

WIDTH = 320
HEIGHT = 192
FRAMES = 9
FPS = 24
SEED = 0
LEAST_PSNR = 35
INT8 = parse_yaml((Path(__file__).parent.parent / "configs/int8-attention.yaml").read_text())
NO_WARM_UP = {"compilation_config": {"skip_warmup": True}}  # it would make a 720p clip
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ATTENTION_GAIN = 8  # see save_model
PICTURE_GAIN = 3  # restores the contrast that `soften` blurs away


class StockResult(NamedTuple):
    frames: np.ndarray
    tokens: int


class Check(NamedTuple):
    name: str
    figure: str
    passed: bool


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function, and give all of its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def train_tokenizer(text: str) -> Any:
    """Train a byte-level BPE like Cosmos3's own, which loses no byte and makes about one token of each word."""
    learner = ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>", "<|vision_start|>"]
    learner.train_from_iterator([text], min_frequency=1, special_tokens=special, show_progress=False)
    assert learner.decode(learner.encode(text).ids) == text
    return PreTrainedTokenizerFast(
        tokenizer_object=learner._tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def soften(last_layer: torch.nn.Conv3d) -> None:
    """Give the decoder's last layer a blur for its kernel, and pale colours.

    A random one draws coloured noise, pixel by pixel, of which H.264 keeps 19 dB. An MP4 of that would show nothing.
    """
    colours = last_layer.weight[:3, :, 0, 0, 0]
    colours = colours[:1] + 0.2 * colours
    taps = torch.tensor([[0.42, 0.42, 0.16], [0.16, 0.42, 0.42]])  # for the first and second pixel of a 2x2 patch
    kernel = torch.einsum("ci,t,yh,xw->cxyithw", colours, torch.ones(3), taps, taps)
    last_layer.weight.copy_(PICTURE_GAIN * kernel.flatten(0, 2))
    last_layer.bias.zero_()


def standardize_latents(vae: Any, image: Image.Image) -> None:
    """Scale the encoder's last layer until this image's latents vary as much as noise does.

    A random encoder gives nearly the same latents for any image, so the clip would not depend on its first frame.
    """
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    deviation, mean = torch.std_mean(vae.encode(pixels).latent_dist.mode(), dim=(0, 2, 3, 4))
    channels = len(mean)  # the layer's other half gives the variances
    vae.quant_conv.weight[:channels] /= deviation.view(-1, 1, 1, 1, 1)
    vae.quant_conv.bias[:channels] = (vae.quant_conv.bias[:channels] - mean) / deviation


@torch.no_grad()
def save_model(folder: Path, text: str, image: Path) -> None:
    """Save a random model of two layers, at diffusers' default sizes, which are Nano's."""
    torch.manual_seed(0)
    tokenizer = train_tokenizer(text)
    transformer = random_transformer(num_hidden_layers=2, vocab_size=len(tokenizer))
    for layer in transformer.layers:
        # A mean over 1,500 random values is near zero, and would hide any error in attention.
        layer.self_attn.to_add_out.weight *= ATTENTION_GAIN
    vae = published_vae()
    standardize_latents(vae, cover(image))
    soften(vae.decoder.conv_out)
    save_checkpoint(folder, transformer.bfloat16(), vae.bfloat16(), distilled=True)
    tokenizer.save_pretrained(folder / "text_tokenizer")


def cover(path: Path) -> Image.Image:
    """Size the image as trtllm-serve does, with Lanczos. Left to itself, diffusers would use a bilinear filter."""
    image = Image.open(path).convert("RGB")
    scale = max(WIDTH / image.width, HEIGHT / image.height)
    image = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), Image.Resampling.LANCZOS)
    left = (image.width - WIDTH) // 2
    top = (image.height - HEIGHT) // 2
    return image.crop((left, top, left + WIDTH, top + HEIGHT))


def run_stock(folder: Path, text: str, image: Path) -> StockResult:
    """Make the clip with stock diffusers, in float32."""
    pipeline = Cosmos3DistilledModularPipeline.from_pretrained(str(folder))
    pipeline.load_components(dtype=torch.float32)
    made = pipeline(
        prompt=text,
        add_duration_template=False,  # diffusers would add sentences to JSON, and trtllm-serve adds nothing to this
        add_resolution_template=False,
        image=cover(image),
        width=WIDTH,
        height=HEIGHT,
        num_frames=FRAMES,
        fps=FPS,
        generator=torch.Generator().manual_seed(SEED),
        output_type="np",
        output=["videos", "cond_input_ids"],
    )
    return StockResult(np.round(255 * made["videos"]).astype(np.uint8), len(made["cond_input_ids"]))


def request(url: str, prompt: dict[str, Any], image: Path, format: str) -> Clip:
    shape = {"size": f"{WIDTH}x{HEIGHT}", "num_frames": FRAMES, "fps": FPS}
    clip = vg.Client(url).video(prompt, image=image, seed=SEED, format=format, **shape)
    print(f"{format}, {clip.receipt['kernels']['attention']}: {clip.receipt['seconds']}", flush=True)
    return clip


def check_bounds(stock: StockResult, mp4: Clip, int8: Clip, dense: Clip, control: Clip) -> list[Check]:
    """Compare our clips with stock's. `control` had only half of the prompt, and must be told apart."""
    spread = stock.frames[1:].std(axis=(1, 2)).mean()  # within each channel of each generated frame
    clipped = np.isin(stock.frames, (0, 255)).mean()
    tokens = mp4.receipt["prompt"]["tokens"]
    steps = mp4.receipt["request"]["num_inference_steps"]
    mp4_kernel, int8_kernel, dense_kernel = (clip.receipt["kernels"]["attention"] for clip in (mp4, int8, dense))
    ran_as_asked = mp4_kernel.startswith("int8") and int8_kernel == mp4_kernel and dense_kernel == "sdpa"
    levels = np.abs(dense.frames.astype(int) - stock.frames)
    mp4_db = psnr(mp4.frames, stock.frames)
    int8_db = psnr(int8.frames, stock.frames)
    control_db = psnr(control.frames, stock.frames)
    return [
        Check("stock's frames vary", f"deviation {spread:.1f} levels", spread > 20),
        Check("and are not saturated", f"{clipped:.2%} at 0 or 255", clipped < 0.05),
        Check("both read the whole prompt", f"{tokens} and {stock.tokens} tokens", tokens == stock.tokens),
        Check("the tuned path ran", f"{steps} steps, {mp4_kernel}", steps == 4 and ran_as_asked),
        Check("INT8, the decoded MP4", f"{mp4_db:.1f} dB", mp4_db >= LEAST_PSNR),
        Check("INT8, lossless", f"{int8_db:.1f} dB", int8_db >= LEAST_PSNR),
        Check("dense float32", f"{levels.max()} level(s), in {(levels > 0).mean():.3%} of values", levels.max() <= 1),
        Check("half of the prompt misses the bound", f"{control_db:.1f} dB", control_db < LEAST_PSNR),
    ]


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and refuse a folder that lacks NVIDIA's two files."""
    data = os.environ.get("VISUALGEN_UPSTREAM_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--assets",
        type=Path,
        default=data and Path(data, "cosmos-assets"),
        required=not data,
        help="Default: cosmos-assets under VISUALGEN_UPSTREAM_DATA.",
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/main_job"), help="For the clip and a sheet.")
    arguments = parser.parse_args()
    for name in ("humanoid_robot.json", "humanoid_robot.jpg"):
        if not (arguments.assets / name).is_file():
            parser.error(f"there is no {name} in {arguments.assets}")
    return arguments


def main() -> None:
    """Make the clip in each way, save it with a contact sheet, and print the checks."""
    arguments = parse_arguments()
    image = arguments.assets / "humanoid_robot.jpg"
    prompt = json.loads((arguments.assets / "humanoid_robot.json").read_bytes())
    text = json.dumps(prompt, separators=(",", ":"))  # as NVIDIA's notebooks send it
    half = dict(list(prompt.items())[len(prompt) // 2 :])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "nano-width")
        in_new_process(save_model, folder, text, image)
        stock = in_new_process(run_stock, folder, text, image)
        with vg.serve(folder, config=INT8 | NO_WARM_UP, device="cpu") as server:
            mp4 = request(server.url, prompt, image, "mp4")
            int8 = request(server.url, prompt, image, "safetensors")
        with vg.serve(folder, config=NO_WARM_UP, device="cpu") as server:
            dense = request(server.url, prompt, image, "safetensors")
            control = request(server.url, half, image, "safetensors")

    mp4.save(arguments.out / "clip.mp4")
    rows = {"stock": stock.frames, "our MP4": mp4.frames, "half of\nthe prompt": control.frames}
    sheet({name: frames[::4] for name, frames in rows.items()}).save(arguments.out / "sheet.png")
    for warning in mp4.receipt["warnings"]:
        print(f"warning: {warning}")
    checks = check_bounds(stock, mp4, int8, dense, control)
    for check in checks:
        print(f"{'ok' if check.passed else 'MISSED':8}{check.name:38}{check.figure}")
    sys.exit(0 if all(check.passed for check in checks) else 1)


if __name__ == "__main__":
    main()
