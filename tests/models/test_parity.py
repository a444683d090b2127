"""Our forward pass and sampling loops against stock diffusers'."""

import dataclasses
from functools import cache

import numpy as np
import pytest
import torch
from diffusers import Cosmos3DistilledModularPipeline, Cosmos3OmniPipeline
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME, file_bytes, plan_on_cpu
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.models.cosmos3.pipeline import Cosmos3Pipeline
from visualgen.models.state import RequestState
from visualgen.request.resolve import resolve

MODELS = ["pocket", "pocket-4step", "base", "distilled", "edge"]
TASKS = ["text-to-image", "text-to-video", "image-to-video"]


@cache
def load_stock(folder, dtype):
    if not open_checkpoint(folder).distilled:
        return Cosmos3OmniPipeline.from_pretrained(folder, dtype=dtype)
    pipeline = Cosmos3DistilledModularPipeline.from_pretrained(str(folder))
    pipeline.load_components(dtype=dtype)
    return pipeline


def make_plan(folder, task, **changes):
    checkpoint = open_checkpoint(folder)
    # 80 / 16 = 5 latent rows, which 2x2 patches must pad.
    width, height, frames = (96, 64, 17) if checkpoint.pixels_per_latent == 8 else (64, 80, 9)
    image = file_bytes(Image.open(FIRST_FRAME).resize((width, height)))
    params = vg.VisualGenParams(
        width=width,
        height=height,
        num_frames=1 if task == "text-to-image" else frames,
        frame_rate=10,
        seed=3,
        negative_prompt="blue",
        image_reference=vg.MediaRef(image, "bytes") if task == "image-to-video" else None,
        extra_params={
            "output_type": task.rpartition("-")[2],
            "flow_shift": checkpoint.files.scheduler.get("flow_shift"),
        },
        **({} if checkpoint.distilled else {"num_inference_steps": 6, "guidance_scale": 2.5}),
    )
    plan = resolve("a red car moves right at sunset", params, checkpoint)
    return dataclasses.replace(plan, **{"guidance_interval": (0, 1000)} | changes)


def ours(folder, plan, dtype=torch.float32):
    execution = dataclasses.replace(plan_on_cpu(folder), dtype=str(dtype).removeprefix("torch."))
    pipeline = Cosmos3Pipeline(execution)
    request = RequestState(plan, execution, pipeline.mesh, pipeline.offload, pipeline.quantized)
    return pipeline.generate(request).video.numpy().astype(int)


def stock(folder, plan, dtype=torch.float32, **options):
    options |= {name: getattr(plan, name) for name in ("width", "height", "num_frames")}
    options |= {"prompt": plan.prompt_text, "add_resolution_template": False, "add_duration_template": False}
    options |= {"fps": plan.frame_rate, "generator": torch.Generator().manual_seed(plan.seed), "output_type": "np"}
    if plan.image:
        options["image"] = Image.fromarray(plan.image.pixels)
    if open_checkpoint(folder).distilled:
        video = load_stock(folder, dtype)(**options, output="videos")
    else:
        sampling = {"num_inference_steps": plan.num_inference_steps, "guidance_scale": plan.guidance_scale}
        video = load_stock(folder, dtype)(**options, **sampling, negative_prompt=plan.negative_text).video
    return np.round(255 * video).astype(int)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_float32_is_within_one_level(published, model, task):
    folder = published.get(model) or vg.checkpoint_path(model)
    plan = make_plan(folder, task)
    got, wanted = ours(folder, plan), stock(folder, plan)
    print(f"{model} {task}: largest difference {abs(got - wanted).max()}, in {np.mean(got != wanted):.3%} of values")
    assert got.shape == wanted.shape and wanted.std() > 10
    assert abs(got - wanted).max() <= 1


@pytest.mark.parametrize("model", ["base", "distilled"])
def test_the_comparison_would_notice_a_wrong_prompt_or_rate(published, model):
    plan = make_plan(published[model], "text-to-video")
    wanted = stock(published[model], plan)
    for change in ({"prompt_text": "a red car moves left at sunset"}, {"frame_rate": 24}):
        assert abs(ours(published[model], dataclasses.replace(plan, **change)) - wanted).max() > 1


@pytest.mark.slow
@pytest.mark.parametrize("task", ["text-to-image", "image-to-video"])
@pytest.mark.parametrize("model", ["pocket", "pocket-4step", "base", "distilled"])
def test_bf16_is_as_close_to_float32_as_stocks(published, model, task):
    folder = published.get(model) or vg.checkpoint_path(model)
    errors = []
    for seed in range(
        32 if (model, task) == ("pocket-4step", "text-to-image") else 4
    ):  # rounding can nudge a whole subject, so one seed says little
        plan = make_plan(folder, task, seed=seed, **({"num_frames": 5} if task == "image-to-video" else {}))
        exact = stock(folder, plan)
        errors.append([abs(run(folder, plan, torch.bfloat16) - exact).mean() for run in (ours, stock)])
    our_error, stock_error = np.mean(errors, axis=0)
    print(f"{model} {task}: mean error {our_error:.3f}, stock's {stock_error:.3f}")
    assert our_error <= 1.05 * stock_error  # two roundings of equal precision differ by a few percent


def test_guidance_applies_only_inside_its_interval(published):
    def stop_guiding(pipeline, index, timestep, tensors):
        if index + 1 < len(pipeline.scheduler.timesteps) and pipeline.scheduler.timesteps[index + 1] < 400:
            pipeline._guidance_scale = 1.0
        return tensors

    folder = published["base"]
    plan = make_plan(folder, "text-to-image", guidance_interval=(400, 1000), guidance_scale=7.0)
    got = ours(folder, plan)
    assert abs(got - stock(folder, plan, callback_on_step_end=stop_guiding)).max() <= 1
    assert abs(got - stock(folder, plan)).max() > 1
