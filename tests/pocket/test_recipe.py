import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import QUICK, ROOT
from visualgen.models.cosmos3.segments import video_segment
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.pocket import loop, vae
from visualgen.pocket.__main__ import STAGES, app
from visualgen.pocket.judge import load_detector
from visualgen.pocket.judge_training import draw_example, train_judge
from visualgen.pocket.muon import orthogonalize
from visualgen.pocket.teacher import PROMPT_TOKENS, read_prompts
from visualgen.pocket.words import draw_prompt, token_ids
from visualgen.pocket.world import HELD_OUT, draw_scene


@pytest.fixture(scope="module")
def stock():
    from diffusers import Cosmos3OmniPipeline

    return Cosmos3OmniPipeline.from_pretrained(vg.checkpoint_path("pocket"))


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder in which every stage has taken a few steps, and the results have been exported."""
    folder = tmp_path_factory.mktemp("pocket")
    # The VAE's first step has only stills, and the student's third is its first on clips.
    steps = {"vae": 4, "teacher": 2, "student": 3, "judge": 2, "fog": 2}
    assert STAGES.keys() - steps.keys() == {"sound"}  # which test_omni_recipe.py runs, with omni
    commands = [[stage, "--steps", str(steps[stage])] for stage in steps]
    for command in [*commands, ["export", "--out", str(folder)]]:
        result = CliRunner().invoke(app, [*command, "--work", str(folder)], catch_exceptions=False)
        assert result.exit_code == 0
    return folder


def shapes_in(path):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in load_file(path).items()}


def test_every_stage_runs_and_exports_what_is_bundled_but_for_the_values(work):
    """It is one test so that the stages run once, however the tests are shared among processes."""
    for name in ("pocket", "pocket-4step"):
        bundled = vg.checkpoint_path(name)
        for path in bundled.glob("*/*.safetensors"):
            assert shapes_in(work / name / path.relative_to(bundled)) == shapes_in(path)
        ours = json.loads((work / name / "visualgen.json").read_text())
        theirs = json.loads((bundled / "visualgen.json").read_text())
        assert ours.pop("revision") != theirs.pop("revision")
        assert ours.items() >= theirs.items()
    assert shapes_in(work / "judge.safetensors") == shapes_in(ROOT / "visualgen/pocket/judge.safetensors")
    assert shapes_in(work / "fog.safetensors") == shapes_in(ROOT / "assets/lora/fog.safetensors")

    # The teacher's last layer and the adapter's second halves start at zero, and the student starts as the teacher.
    teacher = torch.load(work / "teacher.pt")["states"][0]["proj_out.weight"]
    student = torch.load(work / "student.pt")["states"][0]["proj_out.weight"]
    assert teacher.any() and not torch.equal(student, teacher)
    assert all(tensor.any() for tensor in load_file(work / "fog.safetensors").values())

    with_fog = QUICK | {"runtime_lora_config": {"path": str(work / "fog.safetensors")}}
    with vg.VisualGen(work / "pocket-4step", with_fog) as engine:
        assert engine.generate("a red car").video.shape == (1, 17, 64, 96, 3)


def test_the_rate_warms_up_holds_and_cools_down(tmp_path):
    stage = loop.Stage("any", tmp_path, steps=1000)
    rates = [stage.rate(step, cooldown=0.5, floor=0.1) for step in (25, 50, 501, 751, 1000)]
    assert rates == pytest.approx([0.5, 1, 1, 0.55, 0.1018])


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_muon_keeps_a_matrixs_directions_and_evens_out_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix) @ right.T
    torch.testing.assert_close(core, core.diagonal().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diagonal().min() <= core.diagonal().max() < 1.25


@torch.no_grad()
def test_the_bundled_judge_agrees_with_the_targets_that_training_draws():
    rng = np.random.default_rng(0)
    examples = [draw_example(rng) for _ in range(40)]
    wanted = {name: torch.cat([example[name] for example in examples]) for name in examples[0]}
    got = load_detector()(wanted["pixels"])
    assert (got["found"].sigmoid() - wanted["found"]).abs().mean() < 0.01
    assert (got["offset"] - wanted["offset"]).abs().mean(1)[wanted["near"]].mean() < 0.15
    for head in ("subject", "colour"):
        labelled = wanted[head] >= 0
        assert (got[head].argmax(1) == wanted[head])[labelled].float().mean() > 0.9


def test_a_stage_names_the_one_that_it_needs(tmp_path):
    with pytest.raises(vg.VisualGenError, match=r"visualgen\.pocket vae"):
        STAGES["teacher"].train(loop.Stage("teacher", tmp_path, 1))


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
    assert (vae.encode(stock.vae, pixels) - latents).abs().max() < 1e-4
    assert (vae.decode(stock.vae, latents).clamp(-1, 1) - stock.vae.decode(latents).sample).abs().max() < 1e-4


@torch.no_grad()
def test_the_padded_batched_pass_equals_the_stock_one_sample_at_a_time(stock):
    prompts = [token_ids(["red", "car", "left"], system=True), token_ids([], system=False)]
    latents, timesteps = (
        torch.randn(2, 16, 3, 4, 6, generator=torch.Generator().manual_seed(0)),
        torch.tensor([900.0, 300.0]),
    )
    model = Cosmos3Transformer(stock.transformer)
    (batched,) = model([video_segment(latents, 24, clean_frames=1)], timesteps, read_prompts(model, prompts, latents))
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


def test_a_run_that_diverges_stops_before_it_saves(tmp_path):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(vg.VisualGenError, match="diverged"):
        for _ in loop.Stage("toy", tmp_path, 1).run(model):
            model.weight.data.fill_(torch.nan)
    assert not (tmp_path / "toy.pt").exists()
