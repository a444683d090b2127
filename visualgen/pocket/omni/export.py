"""Writes pocket-omni in the published Cosmos3 layout."""

import shutil
from pathlib import Path
from typing import Any

import torch

from visualgen.checkpoint.locate import checkpoint_path
from visualgen.checkpoint.profile import Shape
from visualgen.pocket import export as teacher
from visualgen.pocket.loop import load_stage
from visualgen.pocket.omni.examples import HINTS
from visualgen.pocket.omni.lessons import DOMAIN
from visualgen.pocket.omni.sound import build_sound_tokenizer
from visualgen.pocket.omni.training import build_omni_transformer
from visualgen.pocket.omni.words import VOCABULARY, build_tokenizer
from visualgen.pocket.omni.world import FRAME_RATE

FLOW_SHIFT = 5.0  # motion and timing are settled while there is much noise, so most steps are spent there
SAMPLING = {"num_inference_steps": 10, "guidance_scale": 1.5}
PROFILE = teacher.PROFILE.model_copy(
    update={
        "image": teacher.PROFILE.image.model_copy(update=SAMPLING),
        "video": teacher.PROFILE.video.model_copy(update=SAMPLING),
        "largest": Shape(width=320, height=192, num_frames=33),  # the canvas that diffusers pads actions' frames to
        "trained_frame_rate": float(FRAME_RATE),
        "trained_hints": tuple(HINTS),
        "largest_action": 1.0,
        "vocabulary": VOCABULARY,
        "least_round_trip_psnr": 24.0,  # the VAE never saw a flag, and keeps one less well
    }
)


@torch.no_grad()
def fill_other_domains(transformer: Any) -> None:
    """Give the domains that were never trained the weights of the one that was, so that none is left random."""
    for projection in (transformer.action_proj_in, transformer.action_proj_out):
        for table in projection.parameters():
            table.copy_(table[DOMAIN.id].clone())


def export_omni(work: Path, folder: Path) -> None:
    """Write the transformer and the sound decoder that were trained in `work`, beside a copy of the teacher's VAE."""
    transformer = build_omni_transformer()
    sound_tokenizer = build_sound_tokenizer()
    load_stage(transformer, work, "omni")
    load_stage(sound_tokenizer, work, "sound")
    fill_other_domains(transformer)
    transformer.half().save_pretrained(folder / "transformer")
    sound_tokenizer.half().save_pretrained(folder / "sound_tokenizer")
    build_tokenizer().save_pretrained(folder / "text_tokenizer")
    shutil.copytree(checkpoint_path("pocket") / "vae", folder / "vae", dirs_exist_ok=True)
    teacher.save_index(folder, distilled=False, has_sound=True, flow_shift=FLOW_SHIFT)
    teacher.save_profile(folder, PROFILE)
