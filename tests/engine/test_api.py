import asyncio
import hashlib
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, INT8, copy_model, edit_json, file_bytes
from visualgen.kernels import library
from visualgen.media.compare import psnr
from visualgen.media.video import decode_video
from visualgen.models.vae import Autoencoder

FRAME = vg.MediaRef(FIRST_FRAME, "path")
STILL, CLIP = vg.VisualGenParams(seed=0, extra_params=IMAGE), vg.VisualGenParams(seed=0, image_reference=FRAME)


def test_outputs_have_upstreams_shapes_and_save_by_suffix(student, tmp_path):
    still, clip = student.generate("a red car", STILL), student.generate("it moves right", CLIP)
    assert (still.image.shape, still.video, clip.video.shape, clip.image) == (
        (1, 64, 96, 3),
        None,
        (1, 17, 64, 96, 3),
        None,
    )
    assert np.array_equal(Image.open(still.save(tmp_path / "a.png")), still.image[0])
    assert psnr(torch.from_numpy(decode_video(clip.save([tmp_path / "a.mp4"])[0].read_bytes())), clip.video[0]) > 30
    assert clip.metrics.generation > clip.metrics.denoise > 0
    for name, message in (
        ("a.png", "17 frames cannot be saved as png"),
        ("a.gif", "is unknown"),
        ("a", "needs a suffix"),
    ):
        with pytest.raises(vg.RequestError, match=message):
            clip.save(tmp_path / name)


def test_the_receipt_says_what_happened(student):
    receipt = json.loads(json.dumps(student.generate("The crimson sedan drives right", CLIP).receipt))
    assert receipt["format"] == 1 and receipt["model"]["distilled"] and receipt["warnings"] == []
    assert (
        receipt["request"].items()
        >= {"task": "image-to-video", "num_inference_steps": 4, "guidance_scale": 1, "seed": 0}.items()
    )
    assert receipt["input_image"]["sha256"] == hashlib.sha256(FIRST_FRAME.read_bytes()).hexdigest()
    assert receipt["prompt"]["understood"] == ["red", "car", "right"]
    assert receipt["kernels"] == {"attention": "sdpa"}


def test_a_drawn_seed_makes_the_same_picture_again(student):
    first = student.generate("a robot", vg.VisualGenParams(extra_params=IMAGE))
    again = student.generate("a robot", vg.VisualGenParams(extra_params=IMAGE, seed=first.receipt["request"]["seed"]))
    assert torch.equal(first.image, again.image)


NOISE = vg.MediaRef(file_bytes(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)), "bytes")


@pytest.mark.parametrize(
    ("prompt", "fields", "warning"),
    [
        ("a teapot", {}, "understood no word"),
        ("a red car and a blue car", {}, "more than one colour (red, blue)"),
        ("a red car by day", {"max_sequence_length": 5}, "prompt lost its last 2 tokens"),
        ("a car", {"image_reference": NOISE}, "reproduces this image poorly"),
    ],
)
def test_warnings_reach_the_receipt_and_the_log(student, caplog, prompt, fields, warning):
    assert warning in " ".join(student.generate(prompt, vg.VisualGenParams(seed=0, **fields)).receipt["warnings"])
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("model", "config", "steps"), [("pocket-4step", None, 4), ("pocket-4step", INT8, 4), ("pocket", None, 5)]
)
def test_a_seed_gives_the_same_pixels_whatever_ran_before(model, config, steps):
    def give_up(step):
        raise KeyboardInterrupt

    params = CLIP.model_copy(update={"num_inference_steps": steps})
    with vg.VisualGen(model, config) as engine:
        first, state = engine.generate("the car moves left", params).video, torch.get_rng_state()
        engine.generate("a blue robot", vg.VisualGenParams(width=64, height=32, num_frames=5, num_inference_steps=4))
        with pytest.raises(KeyboardInterrupt):
            engine.generate("a truck", params, on_step=give_up)
        assert torch.equal(state, torch.get_rng_state())
        torch.manual_seed(99)
        assert torch.equal(
            first, engine.generate("the car moves left", params, on_step=lambda step: step.preview()).video
        )
        assert not torch.equal(
            first, engine.generate("the car moves left", params.model_copy(update={"seed": 1})).video
        )


def test_the_first_frame_stays_anchored_at_every_step(student):
    previews = []
    clip = student.generate(
        "the car jumps", CLIP, on_step=lambda step: previews.append((step.number, step.sigma, step.preview()))
    )
    assert [(number, round(sigma, 2)) for number, sigma, _ in previews] == [(1, 1), (2, 0.94), (3, 0.83), (4, 0.62)]
    assert all(torch.equal(preview[0], clip.video[0, 0]) for *_, preview in previews)
    assert torch.equal(previews[-1][2], clip.video[0])


@pytest.mark.parametrize("config", [None, INT8])
def test_nan_is_an_error_that_names_the_step(config):
    with vg.VisualGen("pocket-4step", config) as engine:
        pipeline, calls = engine._executor.pipeline, iter(range(1, 99))
        clean = engine.generate("a car", STILL).image
        values = pipeline.transformer.generator[1].self_attn.add_v_proj  # so that it must pass through the kernel
        with values.register_forward_hook(lambda _, __, out: out * math.nan if next(calls) == 2 else out):
            with pytest.raises(vg.GenerationError, match="NaN or infinity in the latents at step 2 of 4"):
                engine.generate("a car", STILL)
            assert torch.equal(engine.generate("a car", STILL).image, clean)
        with pipeline.autoencoder.vae.decoder.register_forward_hook(lambda _, __, out: out * math.nan):
            (failed,) = engine.generate(["a car"], STILL)
        assert "VAE's output" in failed.error and failed.image is None


def test_weights_that_cannot_fit_are_refused_before_they_are_read(tmp_path):
    folder = copy_model("pocket", tmp_path)
    edit_json(folder / "transformer/config.json", hidden_size=10**6)
    with pytest.raises(vg.CheckpointError, match=r"take \d+ GB, but the device"):
        vg.VisualGen(folder)


def ask_for_too_much(*arguments, **options):
    return torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_is_named(student, monkeypatch):
    monkeypatch.setattr("visualgen.attention.dispatch.run_kernel", ask_for_too_much)
    with pytest.raises(vg.GenerationError, match="out of memory"):
        student.generate("a car", STILL)


def test_running_out_of_memory_in_a_preview_is_named(student, monkeypatch):
    monkeypatch.setattr(student._executor.pipeline.autoencoder, "decode", ask_for_too_much)
    with pytest.raises(vg.GenerationError, match="out of memory"):
        student.generate("a car", STILL, on_step=lambda step: step.preview())


def test_int8_really_runs_and_stays_close(student):
    with vg.VisualGen("pocket-4step", INT8) as engine:
        fast, dense = (each.generate("the car moves right", CLIP) for each in (engine, student))
    assert fast.receipt["kernels"]["attention"] == f"int8-cpu-{library.instruction_set()}"
    assert 30 < psnr(fast.video, dense.video) < math.inf


def test_a_missing_kernel_stands_in_the_receipt(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    with vg.VisualGen("pocket-4step", INT8) as engine:
        receipt = engine.generate("a car", STILL).receipt
    assert receipt["kernels"]["attention"] == "sdpa" and "was not built" in receipt["warnings"][0]


def test_lists_async_and_defaults(student):
    async def wait():
        return await student.generate_async("a truck", STILL)

    wanted = student.generate("a truck", STILL).image
    pending = student.generate_async(["a car", "a truck"], STILL)
    assert torch.equal(asyncio.run(wait()).image, wanted)
    assert torch.equal(pending.result(60)[1].image, wanted) and pending.done
    with pytest.raises(ValueError, match="distilled Cosmos3 checkpoint"):
        student.generate_async("a car", vg.VisualGenParams(guidance_scale=6))
    with pytest.raises(NotImplementedError):
        student.generate(["a car"], [STILL])
    assert student.generate("a car", student.default_params).video.shape[1] == 17
    assert set(student.extra_param_specs) == set(student.default_params.extra_params)


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({}, ["96x64, 17 frames"]),
        ({"resolutions": [[32, 64], [64, 1024]], "num_frames": [1, 5]}, ["64x32, 1 frames", "64x32, 5 frames"]),
        ({"num_frames": []}, []),
        ({"skip_warmup": True}, []),
    ],
)
def test_warm_up_follows_the_config(caplog, config, wanted):
    with caplog.at_level("INFO", "visualgen"), vg.VisualGen("pocket", {"compilation_config": config}) as engine:
        assert [
            line.split("up ")[1].split(", in")[0] for line in caplog.messages if line.startswith("Warmed")
        ] == wanted
    with pytest.raises(vg.GenerationError, match="shut down"):
        engine.generate("a car")


@pytest.mark.parametrize(("lengths", "encoded"), [([1], []), ([4], []), ([1, 5], [(32, 64)])])
def test_warm_up_runs_the_encoder_for_clips_in_no_more_requests(caplog, monkeypatch, lengths, encoded):
    sizes = []
    encode = Autoencoder.encode

    def watched(autoencoder, frames):
        sizes.append(tuple(frames.shape[1:3]))
        return encode(autoencoder, frames)

    monkeypatch.setattr(Autoencoder, "encode", watched)
    with caplog.at_level("INFO", "visualgen"):
        vg.VisualGen("pocket", {"compilation_config": {"resolutions": [[32, 64]], "num_frames": lengths}}).shutdown()
    assert sizes == encoded
    assert caplog.text.count("Warmed up") == len(lengths)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(vg.ConfigError, match="finds no GPU"):
        vg.VisualGen("pocket", device="cuda")
