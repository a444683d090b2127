import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import QUICK
from visualgen.kernels.dense import dense_attention
from visualgen.models.cosmos3.segments import video_segment
from visualgen.models.cosmos3.text import load_tokenizer
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.models.vae import Autoencoder
from visualgen.pocket.__main__ import app
from visualgen.pocket.loop import Stage
from visualgen.pocket.omni import words
from visualgen.pocket.omni.examples import Encoder, draw_shard, load_examples
from visualgen.pocket.omni.gradients import attend_by_products
from visualgen.pocket.omni.lessons import Syllabus
from visualgen.pocket.omni.training import build_omni_transformer, start_from_teacher, train_omni
from visualgen.pocket.omni.trials import Trial
from visualgen.pocket.teacher import PROMPT_TOKENS
from visualgen.request.prompts import default_negative_prompt, system_prompt

BUNDLED = vg.checkpoint_path("pocket-omni")


@pytest.mark.slow
def test_both_stages_run_and_export_what_is_bundled_but_for_the_values(tmp_path):
    for command in (
        ["omni", "--steps", "2", "--clips", "40"],
        ["sound", "--steps", "2"],
        ["export-omni", "--out", str(tmp_path)],
    ):
        assert CliRunner().invoke(app, [*command, "--work", str(tmp_path)], catch_exceptions=False).exit_code == 0
    made = tmp_path / "pocket-omni"
    for path in BUNDLED.rglob("*.*"):
        ours = made / path.relative_to(BUNDLED)
        if path.suffix == ".safetensors":
            assert {name: x.shape for name, x in load_file(ours).items()} == {
                name: x.shape for name, x in load_file(path).items()
            }
        elif path.name in ("visualgen.json", "model_index.json"):
            assert json.loads(ours.read_text()) | {"revision": 0} == json.loads(path.read_text()) | {"revision": 0}
    trained = load_file(made / "transformer/diffusion_pytorch_model.safetensors")
    assert trained["action_proj_out.fc.weight"].any() and trained["audio_proj_out.weight"].any()  # they start at zero
    with vg.VisualGen(made, QUICK) as engine:
        params = vg.VisualGenParams(num_inference_steps=1, extra_params={"enable_audio": True})
        assert engine.generate("a red car", params).audio.shape == (1, 2, 17_000)


@pytest.mark.slow
def test_training_again_starts_from_the_bundled_weights_and_resumes_as_the_same_run(tmp_path, monkeypatch):
    def train(work):
        train_omni(Stage("omni", tmp_path / work, 2), batch=2, clips=6, again=True)
        return torch.load(tmp_path / work / "omni.pt")["states"][0]

    whole = train("whole")
    bundled = load_file(BUNDLED / "transformer/diffusion_pytorch_model.safetensors")
    assert 0 < max((whole[name] - weight).abs().max() for name, weight in bundled.items()) < 0.01
    with monkeypatch.context() as patch:
        patch.setattr("visualgen.pocket.loop.SAVE_EVERY", 1)
        patch.setattr(Stage, "steps_left", lambda stage: range(1, 2))
        train("cut")
    torch.testing.assert_close(train("cut"), whole, rtol=0, atol=0)


def test_stored_examples_have_the_latents_that_a_request_would(tmp_path):
    stored = load_examples(Stage("omni", tmp_path, 1), count=8)
    drawn = draw_shard(Stage("omni examples from 0", tmp_path, 1).stream(0), 8).examples()
    vae = Autoencoder(BUNDLED / "vae", "cpu", torch.float32)
    assert {example.hint is None for example in stored} == {True, False}
    for example, pixels in zip(stored, drawn, strict=True):
        for latents, frames in ((example.latents, pixels.latents), (example.hint, pixels.hint)):
            if frames is not None:
                torch.testing.assert_close(latents.float(), vae.encode(frames)[0], atol=0.01, rtol=0)


def test_no_lesson_has_a_subject_start_jumping_unasked():
    rng = np.random.default_rng(0)
    latents = torch.zeros(16, 5, 1, 1)
    (example,) = draw_shard(rng, 1).examples()
    late_jump = torch.tensor([[1.0, 0.0]] * 4 + [[1.0, 1.0]] * 12)
    grounded = replace(
        example, drive="steady", motion=("right", "jump"), effective=late_jump, latents=latents, worn=None
    )
    prompts = [prompt for _ in range(30) for prompt in Syllabus([grounded]).clip(rng, 4, sound=False).prompts]
    assert all(words.IDS["jump"] in prompt for prompt in prompts)


@torch.no_grad()
def test_the_grown_model_starts_as_the_teacher(teacher):
    stock = build_omni_transformer()
    start_from_teacher(stock)
    segments = [video_segment(torch.randn(1, 16, 2, 4, 6, generator=torch.Generator().manual_seed(0)), 12)]
    ids = torch.tensor([words.token_ids(["red", "car"], system=False)])
    grown, original = (
        model(segments, torch.tensor([700.0]), model.condition(model.read_prompt(ids), segments))[0]
        for model in (Cosmos3Transformer(stock), teacher._executor.pipeline.transformer)
    )
    torch.testing.assert_close(grown, original, atol=1e-4, rtol=0)


def test_the_attention_of_training_is_the_served_one():
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(2, 4, 9, 64, generator=generator)
    k, v = torch.randn(2, 2, 2, 13, 64, generator=generator)
    mask = torch.rand(2, 1, 1, 13, generator=generator) < 0.7
    torch.testing.assert_close(attend_by_products(q, k, v, mask), dense_attention(q, k, v, attn_mask=mask))


def layout(segments):
    return [(s.kind, s.latents.shape[1:], s.noisy.tolist(), s.rate, s.first, s.domain) for s in segments]


def test_each_lesson_is_packed_as_its_request_is_served(pocket_omni):
    rng = np.random.default_rng(0)
    syllabus = Syllabus(Encoder("cpu").encode_shard(draw_shard(rng, 8)).examples())
    lessons = [lesson for step in range(1, 40) for lesson in syllabus.lessons(step, rng, batch=2)]
    assert max(len(prompt) for lesson in lessons for prompt in lesson.prompts) <= PROMPT_TOKENS

    served = []

    def generate(prompt, params):
        update = {"num_inference_steps": 1, "guidance_scale": 1.0, "num_frames": None}
        transformer = pocket_omni._executor.pipeline.transformer
        passes = []
        with transformer.register_forward_pre_hook(lambda _, arguments: passes.append(arguments[0])):
            output = pocket_omni.generate(prompt, params.model_copy(update=update))
        served.append(layout(passes[0]))
        return output

    trial = Trial(generate, 0)
    runs = {"continuation": trial.continuation, "forward": trial.forward, "inverse": trial.inverse}
    runs |= {"policy": trial.policy, "image": trial.sound, "transfer": lambda: trial.transfer("depth")}
    for name, run in runs.items():
        run()
        assert served[-1] in [layout(lesson.segments) for lesson in lessons if lesson.name == name], name


@pytest.mark.parametrize(
    ("text", "understood"),
    [
        ("Stop the green lorry at the red flag", "still green truck flag"),
        ("a robot hops to the left as a rock falls", "robot jump left"),
        (default_negative_prompt() + system_prompt("video"), ""),
    ],
    ids=range(3),
)
def test_the_bundled_tokenizer_gives_the_ids_of_training(text, understood):
    tokenizer = load_tokenizer(BUNDLED / "text_tokenizer")
    assert tokenizer.encode(text, add_special_tokens=False) == [words.IDS[word] for word in understood.split()]
