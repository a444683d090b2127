import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import visualgen as vg
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.pocket import loop, whole_clip
from visualgen.pocket.__main__ import STAGES, app
from visualgen.pocket.judge_training import train_judge
from visualgen.pocket.teacher import PROMPT_TOKENS, read
from visualgen.pocket.words import draw_prompt, token_ids
from visualgen.pocket.world import HELD_OUT, draw_scene


@pytest.fixture(scope="module")
def stock():
    from diffusers import Cosmos3OmniPipeline

    return Cosmos3OmniPipeline.from_pretrained(vg.checkpoint_path("pocket"))


@pytest.mark.slow
def test_every_stage_runs_and_the_export_serves(tmp_path):
    for command in [[stage, "--steps", "4"] for stage in STAGES] + [["export", "--out", str(tmp_path)]]:
        assert CliRunner().invoke(app, [*command, "--work", str(tmp_path)], catch_exceptions=False).exit_code == 0
    with vg.VisualGen(tmp_path / "pocket-4step") as engine:
        assert engine.generate("a red car").video.shape == (1, 17, 64, 96, 3)


def test_a_stage_names_the_one_that_it_needs(tmp_path):
    with pytest.raises(vg.VisualGenError, match=r"visualgen\.pocket vae"):
        STAGES["teacher"][0](loop.Stage("teacher", tmp_path, 1))


def test_a_resumed_run_is_the_same_run(tmp_path, monkeypatch):
    class Interrupted(loop.Stage):
        def stream(self, step):
            if step == 4:
                raise KeyboardInterrupt
            return super().stream(step)

    monkeypatch.setattr(loop, "SAVE_EVERY", 2)
    with pytest.raises(KeyboardInterrupt):
        train_judge(Interrupted("judge", tmp_path / "resumed", 5))
    for name in ("resumed", "whole"):
        train_judge(loop.Stage("judge", tmp_path / name, 5))
    resumed, whole = (torch.load(tmp_path / name / "judge.pt")["states"][0] for name in ("resumed", "whole"))
    assert all(torch.equal(resumed[key], whole[key]) for key in whole)


@pytest.mark.parametrize("frames", [1, 17])
@torch.no_grad()
def test_the_whole_clip_vae_equals_the_stock_one(stock, frames):
    pixels = torch.rand(2, 3, frames, 32, 48, generator=torch.Generator().manual_seed(0))
    latents = stock.vae.encode(pixels).latent_dist.mode()
    assert (whole_clip.encode(stock.vae, pixels) - latents).abs().max() < 1e-4
    assert (whole_clip.decode(stock.vae, latents).clamp(-1, 1) - stock.vae.decode(latents).sample).abs().max() < 1e-4


@torch.no_grad()
def test_the_padded_batched_pass_equals_the_stock_one_sample_at_a_time(stock):
    prompts = [token_ids(["red", "car", "left"], system=True), token_ids([], system=False)]
    latents, timesteps = (
        torch.randn(2, 16, 3, 4, 6, generator=torch.Generator().manual_seed(0)),
        torch.tensor([900.0, 300.0]),
    )
    model = Cosmos3Transformer(stock.transformer)
    batched = model(latents, timesteps, read(model, prompts, latents), clean_frames=1)
    for ids, x, timestep, got in zip(prompts, latents[:, None], timesteps, batched, strict=True):
        text = stock._prepare_text_segment(ids, "cpu")
        media = stock._prepare_vision_segment(x, True, text.pop("vision_start_temporal_offset"), 24, len(ids), "cpu")
        wanted = stock.transformer(
            position_ids=torch.cat([text.pop("text_mrope_ids"), media.pop("vision_mrope_ids")], dim=1),
            sequence_length=len(ids) + media.pop("num_vision_tokens"),
            vision_timesteps=timestep.repeat(media.pop("num_noisy_vision_tokens")),
            vision_tokens=[x],
            **text,
            **media,
        ).sample[0]
        assert (got - wanted).abs().max() < 1e-3 < wanted.std()


def test_training_never_draws_a_held_out_pair_or_too_long_a_prompt():
    rng = np.random.default_rng(0)
    scenes = [draw_scene(rng) for _ in range(2000)]
    pairs = {(scene.subject, scene.colour) for scene in scenes}
    assert len(pairs) == 22 and not pairs & set(HELD_OUT)
    assert max(len(draw_prompt(scene, rng, clip=True, from_image=False, terse=0)) for scene in scenes) < PROMPT_TOKENS
