"""Tiny random checkpoints with every head, and what stock diffusers makes of them in each mode."""

import json
import shutil
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
import torch
from diffusers import (
    Cosmos3AVAEAudioTokenizer,
    Cosmos3DistilledModularPipeline,
    Cosmos3OmniModularPipeline,
    Cosmos3OmniPipeline,
    UniPCMultistepScheduler,
)
from PIL import Image

from tests.helpers import edit_json, levels_apart
from visualgen.models.cosmos3 import pipeline, sampling
from visualgen.pocket.export import save_checkpoint
from visualgen.pocket.random_model import narrow_vae, random_transformer
from visualgen.pocket.words import IDS, build_tokenizer

POLICY = {"domain_name": "droid_lerobot", "action_chunk_size": 8, "conditioning_fps": 15}


class Result(NamedTuple):
    """What either side makes of a request. The latents are the last chunk's."""

    video: np.ndarray
    latents: torch.Tensor
    action: torch.Tensor | None = None
    audio: torch.Tensor | None = None
    sound_latents: torch.Tensor | None = None


def clip(frames, width=96, height=64, seed=0):
    """Coloured tiles that drift down and to the right, so that no two frames are alike."""
    tiles = np.random.default_rng(seed).integers(256, size=(height // 4 + 1, width // 4 + 1, 3), dtype=np.uint8)
    picture = np.kron(tiles, np.ones((8, 8, 1), np.uint8))
    return np.stack([np.roll(picture, (frame, 2 * frame), axis=(0, 1))[:height, :width] for frame in range(frames)])


def save_omni(folder, distilled):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        vae = narrow_vae()
        sound = Cosmos3AVAEAudioTokenizer(dec_dim=2, dec_c_mults=(1, 1, 2, 2, 2), encoder_enabled=False)
        transformer = random_transformer(
            vocab_size=len(IDS),
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            rope_axes_dim=[6, 5, 5],
            action_gen=True,
            action_dim=64,
            sound_gen=True,
            sound_dim=64,
        )
        for name, weight in transformer.named_parameters():
            if name.endswith("modality_embed"):  # as zeros, they could be left out unnoticed
                weight.data.normal_(std=0.5)
            elif name.startswith("action_proj"):
                weight.data /= 10
    save_checkpoint(folder, transformer, vae, distilled=distilled)
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.normalizer = None  # which would drop the words that it does not know
    tokenizer.save_pretrained(folder / "text_tokenizer")
    sound.save_pretrained(folder / "sound_tokenizer")
    edit_json(folder / "model_index.json", sound_tokenizer=["diffusers", "Cosmos3AVAEAudioTokenizer"])
    if not distilled:  # as published, so that a mode that should switch them off is seen to
        edit_json(folder / "scheduler/scheduler_config.json", use_karras_sigmas=True, sigma_max=200, sigma_min=0.147)
    return folder


def save_all(root):
    base = save_omni(root / "base", distilled=False)
    policy = shutil.copytree(base, root / "policy")
    (policy / "checkpoint.json").write_text(json.dumps({"policy": POLICY}))
    return {"base": base, "distilled": save_omni(root / "distilled", distilled=True), "policy": policy}


def pictures(frames):
    return [Image.fromarray(frame) for frame in frames]


def load_stock(folder, flow_shift=None):
    """With a `flow_shift`, the schedule is the one that trtllm-serve has for a clip that is made from another."""
    stock = Cosmos3OmniPipeline.from_pretrained(folder, dtype=torch.float32)
    stock.set_progress_bar_config(disable=True)
    if flow_shift:
        changes = {"flow_shift": flow_shift, "use_karras_sigmas": False}
        stock.scheduler = UniPCMultistepScheduler.from_config(stock.scheduler.config, **changes)
    return stock


@contextmanager
def recording(owner, method):
    """Collect the first argument of each call of a method."""
    calls = []
    original = getattr(owner, method)

    def record(first, *others, **keywords):
        calls.append(first)
        return original(first, *others, **keywords)

    setattr(owner, method, record)
    try:
        yield calls
    finally:
        delattr(owner, method)


def as_levels(video):
    return np.rint(np.asarray(video) * 255).astype(np.uint8)


def assert_agree(got, wanted):
    assert got.video.shape == wanted.video.shape and levels_apart(got.video, wanted.video) <= 1
    for name in ("latents", "action", "audio", "sound_latents"):
        if getattr(wanted, name) is not None:
            torch.testing.assert_close(getattr(got, name), getattr(wanted, name), atol=1e-4, rtol=0)


def run_ours(engine, prompt, params):
    """Generate, and keep the latents that the sampler ended with."""
    ended = {}

    def watched(*arguments):
        for result in sampling.denoise(*arguments):
            ended.update({segment.kind: segment.latents for segment in result.segments})
            yield result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "denoise", watched)
        out = engine.generate(prompt, params)
    if out.audio is None:
        return Result(out.video[0].numpy(), ended["video"], None if out.action is None else out.action[0])
    return Result(out.video[0].numpy(), ended["video"], None, out.audio[0], ended["sound"][0, :, :, 0, 0])


def run_classic(stock, seed, **call):
    steps = []
    with recording(stock, "decode_sound") as sounds:
        made = stock(
            generator=torch.Generator().manual_seed(seed),
            output_type="np",
            add_duration_template=False,
            add_resolution_template=False,
            callback_on_step_end=lambda _stock, _step, _time, values: steps.append(values["latents"]) or values,
            **call,
        )
    action = made.action[0] if made.action else None
    return Result(as_levels(made.video), steps[-1], action, made.sound, sounds[0] if sounds else None)


def run_modular(stock, seed, distilled_sigmas=None, **call):
    modular = Cosmos3DistilledModularPipeline() if distilled_sigmas else Cosmos3OmniModularPipeline()
    parts = ("transformer", "text_tokenizer", "vae", "scheduler")
    modular.update_components(**{name: getattr(stock, name) for name in parts})
    if distilled_sigmas:
        modular.register_to_config(distilled_sigmas=distilled_sigmas)
    modular.disable_safety_checker()
    modular.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    made = modular(generator=generator, output_type="np", output=["videos", "latents"], **call)
    return Result(as_levels(made["videos"]), made["latents"])
