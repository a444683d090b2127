"""Every mode of Cosmos3 is a list of segments and branches: given only those, the sampler follows stock diffusers.

Each case runs a stock pipeline and records what its transformer is given in each step. The first record supplies the
clean latents and the token ids. The later ones are what our sampler must arrive at.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from diffusers import (
    Cosmos3AVAEAudioTokenizer,
    Cosmos3OmniModularPipeline,
    Cosmos3OmniPipeline,
    CosmosActionCondition,
)
from einops import rearrange
from PIL import Image

import visualgen as vg
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.device import probe_device
from visualgen.execution.plan import plan_execution
from visualgen.models.cosmos3.sampling import Branch, denoise
from visualgen.models.cosmos3.segments import Segment, video_segment
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.models.state import RequestState
from visualgen.optimize.offload import Offload
from visualgen.parallel.mesh import Mesh
from visualgen.request.resolve import resolve

STEPS = 4
SEED = 5
FPS = 10.0
GUIDANCE = 2.5
SIZE = {"width": 96, "height": 64}
PUSHT = 4  # the id of a domain whose actions are 2 wide, which the model pads to 4


class Pass(NamedTuple):
    """What stock's transformer was given once, in our layout."""

    ids: torch.Tensor
    videos: list[torch.Tensor]  # the hints, then the target
    sound: torch.Tensor | None
    action: torch.Tensor | None


def clip(frames, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (frames, SIZE["height"], SIZE["width"], 3), dtype=np.uint8)
    return [Image.fromarray(frame) for frame in pixels]


@pytest.fixture(scope="module")
def stock(published):
    torch.manual_seed(0)
    sound = Cosmos3AVAEAudioTokenizer(
        dec_dim=4, dec_c_mults=(1, 1, 1, 1, 1), vocoder_input_dim=8, encoder_enabled=False
    )
    pipeline = Cosmos3OmniPipeline.from_pretrained(published["base"], sound_tokenizer=sound, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.transformer.requires_grad_(False)
    for name, weight in pipeline.transformer.named_parameters():
        if name.endswith("modality_embed"):  # they start as zeros, which would hide their absence
            weight.normal_()
    return pipeline


def record(stock, pipeline, **call):
    """Run a stock pipeline, and return its transformer's passes."""
    passes = []

    def note(module, args, given):
        sound = given.get("sound_tokens")
        action = given.get("action_tokens")
        passes.append(
            Pass(
                ids=given["input_ids"][None],
                videos=[video.clone() for video in given["vision_tokens"]],
                sound=rearrange(sound[0], "c t -> 1 c t 1 1").clone() if sound else None,
                action=rearrange(action[0], "t c -> 1 c t 1 1").clone() if action else None,
            )
        )

    with stock.transformer.register_forward_pre_hook(note, with_kwargs=True):
        pipeline(
            prompt="a red car",
            negative_prompt="blue",
            fps=FPS,
            num_inference_steps=STEPS,
            guidance_scale=GUIDANCE,
            generator=torch.Generator().manual_seed(SEED),
            output_type="pt",
            **call,
        )
    return passes


@pytest.fixture(scope="module")
def model(stock):
    return Cosmos3Transformer(stock.transformer)


@pytest.fixture
def request_state(published, stock):
    checkpoint = open_checkpoint(published["base"])
    extras = {"flow_shift": stock.scheduler.config.flow_shift}
    plan = resolve(
        "a red car", vg.VisualGenParams(seed=SEED, num_inference_steps=STEPS, extra_params=extras), checkpoint
    )
    execution = plan_execution(vg.VisualGenArgs(), checkpoint, probe_device("cpu"))
    return RequestState(plan, execution, Mesh(), Offload((), "cpu", pin=False), quantized=[])


def only_clean(segment):
    """Blank what is noisy, so that the sampler has to draw stock's noise by itself."""
    return segment.with_latents(torch.zeros_like(segment.latents))


def assert_follows(model, request_state, targets, branches, passes):
    """Check the latents after each step against those that stock begins its next step with."""
    results = list(denoise(model, [only_clean(target) for target in targets], branches, request_state))
    first_of_each_step = passes[:: len(branches)]
    assert len(results) == len(first_of_each_step) == STEPS
    for result, theirs in zip(results, first_of_each_step[1:], strict=False):
        for segment in result.segments:
            expected = {"video": theirs.videos[-1], "sound": theirs.sound, "action": theirs.action}[segment.kind]
            torch.testing.assert_close(segment.latents, expected, atol=1e-4, rtol=1e-4)


def prompt_and_negative(model, passes):
    prompt, negative = passes[:2]
    return [
        Branch("prompt", model.read_prompt(prompt.ids)),
        Branch("negative", model.read_prompt(negative.ids), scale=GUIDANCE),
    ]


def test_continuation_is_a_video_with_more_clean_frames(stock, model, request_state):
    passes = record(stock, stock, video=clip(5), num_frames=17, condition_frame_indexes_vision=[0, 1], **SIZE)
    targets = [video_segment(passes[0].videos[0], FPS, clean_frames=2)]
    assert_follows(model, request_state, targets, prompt_and_negative(model, passes), passes)


def test_sound_is_a_second_noisy_segment(stock, model, request_state):
    passes = record(stock, stock, image=clip(1)[0], num_frames=9, enable_sound=True, **SIZE)
    all_noisy = torch.ones(1, 1, passes[0].sound.shape[2], 1, 1, dtype=torch.bool)
    targets = [
        video_segment(passes[0].videos[0], FPS, clean_frames=1),
        Segment("sound", passes[0].sound, all_noisy, rate=model.config.sound_latent_fps),
    ]
    assert_follows(model, request_state, targets, prompt_and_negative(model, passes), passes)


@pytest.mark.parametrize(
    ("mode", "clean_frames", "actions_are_noisy"),
    [("forward_dynamics", 1, False), ("inverse_dynamics", 3, True), ("policy", 1, True)],
)
def test_the_action_modes_differ_only_in_what_is_clean(
    stock, model, request_state, mode, clean_frames, actions_are_noisy
):
    source = {"video": clip(9)} if mode == "inverse_dynamics" else {"image": clip(1)[0]}
    given = None if actions_are_noisy else torch.linspace(-1, 1, 16).view(8, 2)
    condition = CosmosActionCondition(
        mode=mode, chunk_size=8, domain_name="pusht", resolution_tier=256, raw_actions=given, **source
    )
    passes = record(stock, stock, action=condition)

    noisy = torch.zeros_like(passes[0].action, dtype=torch.bool)
    noisy[:, :2] = actions_are_noisy  # the padding is never noisy
    targets = [
        video_segment(passes[0].videos[0], FPS, clean_frames),
        Segment("action", passes[0].action, noisy, rate=4 * FPS, first=1, domain=PUSHT),
    ]
    assert_follows(model, request_state, targets, prompt_and_negative(model, passes), passes)


def test_transfer_is_clean_videos_and_a_third_branch_without_them(stock, model, request_state):
    pipeline = Cosmos3OmniModularPipeline()
    names = ("transformer", "text_tokenizer", "vae", "scheduler")
    pipeline.update_components(**{name: getattr(stock, name) for name in names})
    pipeline.disable_safety_checker()
    controls = {"edge": clip(9, seed=1), "depth": clip(9, seed=2)}
    passes = record(stock, pipeline, control_videos=controls, control_guidance=1.5, **SIZE)

    *hint_latents, target = passes[0].videos
    hints = tuple(video_segment(latents, FPS, clean_frames=latents.shape[2]) for latents in hint_latents)
    prompt = Branch("prompt", model.read_prompt(passes[0].ids), hints)
    branches = [
        prompt,
        replace(prompt, name="no hints", hints=(), scale=1.5),
        Branch("negative", model.read_prompt(passes[2].ids), hints, scale=GUIDANCE),
    ]
    assert len(hints) == 2
    assert_follows(model, request_state, [video_segment(target, FPS)], branches, passes)
