"""Writes finished stages as checkpoints in the published Cosmos3 layout."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from safetensors.torch import save_file

from visualgen.checkpoint.profile import Defaults, Profile, Shape
from visualgen.pocket.judge import Detector
from visualgen.pocket.latents import load_training_set
from visualgen.pocket.loop import Stage, load_stage
from visualgen.pocket.student import GUIDANCE, SIGMAS
from visualgen.pocket.teacher import build_stock_transformer
from visualgen.pocket.vae import CHANNELS, build_vae
from visualgen.pocket.words import VOCABULARY, build_tokenizer
from visualgen.pocket.world import FRAMES, HEIGHT, WIDTH

STILL = Shape(width=WIDTH, height=HEIGHT, num_frames=1)
CLIP = Shape(width=WIDTH, height=HEIGHT, num_frames=FRAMES)
PROFILE = Profile(
    image=Defaults(shape=STILL, num_inference_steps=35, guidance_scale=GUIDANCE, flow_shift=3.0),
    video=Defaults(shape=CLIP, num_inference_steps=35, guidance_scale=GUIDANCE, frame_rate=12.0),
    largest=Shape(width=2 * WIDTH, height=2 * HEIGHT, num_frames=2 * FRAMES - 1),
    trained_shapes=(STILL, CLIP),
    vocabulary=VOCABULARY,
    least_round_trip_psnr=26.0,
)


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def save_scheduler(folder: Path, flow_shift: float, *, distilled: bool) -> str:
    """Write the scheduler's config, and return the name of its class."""
    if distilled:
        scheduler = FlowMatchEulerDiscreteScheduler(shift=1.0, stochastic_sampling=True)
        scheduler.register_to_config(
            fixed_step_requires_explicit_sigmas=True,
            fixed_step_sampler_config={"sample_type": "sde", "t_list": list(SIGMAS)},
        )
    else:
        scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=flow_shift
        )
    scheduler.save_pretrained(folder / "scheduler")
    return type(scheduler).__name__


def save_checkpoint(folder: Path, transformer: Any, vae: Any, *, distilled: bool, max_shard_size: str = "5GB") -> None:
    """Write the files that stock diffusers and trtllm-serve read."""
    transformer.save_pretrained(folder / "transformer", max_shard_size=max_shard_size)
    vae.save_pretrained(folder / "vae")
    build_tokenizer().save_pretrained(folder / "text_tokenizer")
    save_index(folder, distilled=distilled)


def save_index(folder: Path, *, distilled: bool, has_sound: bool = False, flow_shift: float = 5.0) -> None:
    """Write the scheduler's config, and the index that lists the checkpoint's parts."""
    parts = {
        "transformer": ["diffusers", "Cosmos3OmniTransformer"],
        "vae": ["diffusers", "AutoencoderKLWan"],
        "scheduler": ["diffusers", save_scheduler(folder, flow_shift, distilled=distilled)],
        "text_tokenizer": ["transformers", "PreTrainedTokenizerFast"],
    }
    if has_sound:
        parts["sound_tokenizer"] = ["diffusers", "Cosmos3AVAEAudioTokenizer"]
    options = {"_diffusers_version": "0.43.0", "default_use_system_prompt": distilled, "enable_safety_checker": False}
    write_json(folder / "model_index.json", {"_class_name": "Cosmos3OmniPipeline", **options, **parts})
    if distilled:
        modular = {"_class_name": "Cosmos3DistilledModularPipeline", "_blocks_class_name": "Cosmos3DistilledBlocks"}
        specs = {
            name: [*kind, {"type_hint": kind, "pretrained_model_name_or_path": folder.name, "subfolder": name}]
            for name, kind in parts.items()
        }
        write_json(
            folder / "modular_model_index.json",
            modular | options | {"is_distilled": True, "distilled_sigmas": SIGMAS} | specs,
        )


def save_profile(folder: Path, profile: Profile) -> None:
    """Write the defaults that visualgen reads, with a revision that names the folder's weights."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*/*.safetensors"))))
    profile = profile.model_copy(update={"revision": digest.hexdigest()[:16]})
    write_json(folder / "visualgen.json", profile.model_dump())


def export_model(work: Path, folder: Path, *, distilled: bool) -> None:
    """Write the student if `distilled`, or else the teacher, with the VAE and the defaults that visualgen reads."""
    vae = build_vae()
    transformer = build_stock_transformer()
    data = load_training_set(Stage("teacher", work, steps=1))
    load_stage(vae, work, "vae")
    load_stage(transformer, work, "student" if distilled else "teacher")
    vae.register_to_config(latents_mean=data.mean.tolist(), latents_std=[data.std] * CHANNELS)
    with torch.no_grad():  # the encoder's variance was never trained: make sampling it harmless
        vae.quant_conv.weight[CHANNELS:] = 0
        vae.quant_conv.bias[CHANNELS:] = -20
    save_checkpoint(folder, transformer.half(), vae.half(), distilled=distilled)
    save_profile(folder, PROFILE)


def export_judge(work: Path, path: Path) -> None:
    detector = Detector()
    load_stage(detector, work, "judge")
    save_file(detector.half().state_dict(), path)
