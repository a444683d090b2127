"""Cosmos3, base and distilled. Unlike the other families, it runs on our own forward pass."""

import math
import re
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from visualgen.checkpoint.family import Family, Files, Heads, RobotPolicy, SoundFormat, Traits
from visualgen.checkpoint.index import COSMOS3_PIPELINES
from visualgen.checkpoint.profile import Defaults, Profile, Shape
from visualgen.errors import CheckpointError, quote

BASE_SCHEDULER = "UniPCMultistepScheduler"
DISTILLED_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
# What diffusers assumes where config.json is silent: Cosmos3-Nano's sizes.
DEFAULTS: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "latent_channel": 48,
    "latent_patch_size": 2,
    "patch_latent_dim": 192,
    "vocab_size": 151936,
    "hidden_act": "silu",
}
NANO_AND_SUPER = Profile(
    image=Defaults(
        shape=Shape(width=1024, height=1024, num_frames=1),
        num_inference_steps=50,
        guidance_scale=7.0,
        guidance_interval=(400, 1000),
        flow_shift=3.0,
    ),
    video=Defaults(shape=Shape(width=1280, height=720, num_frames=189), num_inference_steps=35, guidance_scale=6.0),
)
EDGE = Profile(
    image=Defaults(
        shape=Shape(width=640, height=640, num_frames=1), num_inference_steps=50, guidance_scale=4.0, flow_shift=3.0
    ),
    video=Defaults(
        shape=Shape(width=832, height=480, num_frames=121), num_inference_steps=50, guidance_scale=5.0, flow_shift=3.0
    ),
)
ACTION_TASKS = ("forward-dynamics", "inverse-dynamics", "policy")
# No file says what a checkpoint was trained for, so its name must.
TRAINED_FOR = {
    "Text2Image": ("text-to-image",),
    "Image2Video": ("image-to-video",),
    "^pocket(-4step)?$": ("text-to-image", "text-to-video", "image-to-video"),
}


class PolicyBlock(BaseModel):
    """The `policy` of checkpoint.json. The defaults are those of the Policy-DROID checkpoints."""

    domain_name: str = "droid_lerobot"
    action_chunk_size: PositiveInt = 32
    conditioning_fps: float = Field(15.0, gt=0, le=120)


def has_action_head(files: Files) -> bool:
    return bool(files.transformer.get("action_gen") and files.transformer.get("action_dim"))


def read_policy(files: Files) -> RobotPolicy | None:
    if not files.training.get("policy"):
        return None
    try:
        block = PolicyBlock.model_validate(files.training["policy"])
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(["policy", *map(str, problem["loc"])])
        raise CheckpointError(f"{files.name}: checkpoint.json: {key}: {problem['msg']}") from None
    if not has_action_head(files):
        raise CheckpointError(
            f"{files.name} is a robot policy (checkpoint.json has a policy block), "
            "but its transformer does not enable action_gen"
        )
    return RobotPolicy(block.domain_name, block.action_chunk_size, block.conditioning_fps)


def policy_profile(policy: RobotPolicy) -> Profile:
    """Make a robot policy's defaults. It takes 4 steps, and only the noisiest are guided."""
    defaults = Defaults(
        shape=Shape(width=736, height=544, num_frames=policy.chunk_size + 1),
        num_inference_steps=4,
        guidance_scale=3.0,
        guidance_interval=(960, 1001),
        frame_rate=policy.fps,
    )
    return Profile(image=defaults, video=defaults)


def read_sound_format(files: Files) -> SoundFormat | None:
    """Describe the checkpoint's sound, if it has both the head that makes it and the tokenizer that decodes it."""
    if files.sound is None or not (files.transformer.get("sound_gen") and files.transformer.get("sound_dim")):
        return None
    samples_per_token = files.sound.get("hop_size") or math.prod(files.sound.get("dec_strides", (2, 4, 5, 6, 8)))
    return SoundFormat(files.sound.get("sampling_rate", 48000), samples_per_token)


def list_modes(files: Files, policy: RobotPolicy | None) -> tuple[str, ...]:
    if policy:
        return ("policy",)
    modes = ["continuation", "transfer"]
    if has_action_head(files):
        modes += ACTION_TASKS
    if read_sound_format(files):
        modes.append("sound")
    return tuple(modes)


def find_trained_tasks(name: str) -> tuple[str, ...]:
    for pattern, tasks in TRAINED_FOR.items():
        if re.search(pattern, name):
            return tasks
    return ()


def read_sigmas(scheduler: dict[str, Any]) -> tuple[float, ...]:
    """Return a distilled model's fixed noise levels, or none for a base model.

    Refuses a config under which diffusers' scheduler would sample them in another way than ours does.
    """

    def refuse(rule: str) -> CheckpointError:
        return CheckpointError(f"scheduler/scheduler_config.json: {rule}")

    name = scheduler.get("_class_name") or BASE_SCHEDULER
    fixed = scheduler.get("fixed_step_sampler_config") or {}
    sigmas = fixed.get("t_list") if isinstance(fixed, dict) else None
    if name not in (BASE_SCHEDULER, DISTILLED_SCHEDULER):
        raise refuse(f"the scheduler must be {BASE_SCHEDULER} or {DISTILLED_SCHEDULER} (got {quote(name)})")
    if not sigmas:
        if name == DISTILLED_SCHEDULER or scheduler.get("fixed_step_requires_explicit_sigmas"):
            raise refuse("a distilled model needs fixed_step_sampler_config.t_list")
        return ()
    if name == BASE_SCHEDULER:
        raise refuse(f"fixed_step_sampler_config.t_list needs {DISTILLED_SCHEDULER}, not {name}")
    if not scheduler.get("stochastic_sampling"):
        raise refuse("a distilled model needs stochastic_sampling: true")
    if fixed.get("sample_type") not in ("sde", None):
        raise refuse(f"fixed_step_sampler_config.sample_type must be 'sde' (got {quote(fixed['sample_type'])})")
    in_range = isinstance(sigmas, list) and all(isinstance(sigma, int | float) and 0 < sigma <= 1 for sigma in sigmas)
    if not in_range or sigmas != sorted(sigmas, reverse=True):
        raise refuse(f"fixed_step_sampler_config.t_list must descend within (0, 1] (got {quote(sigmas)})")
    for key, value in scheduler.items():
        if value and key.startswith(("use_", "invert_", "shift_")):
            raise refuse(f"{key} would move the steps away from t_list")
    if scheduler.get("shift", 1) != 1:
        raise refuse("shift would move the steps away from t_list")
    return tuple(map(float, sigmas))


def describe(files: Files) -> Traits:
    """Read a Cosmos3 checkpoint's sizes, schedule and defaults from its JSON, and refuse a form that we cannot run."""
    config = DEFAULTS | files.transformer
    positions = config.get("position_embedding_type", "unified_3d_mrope")
    if positions != "unified_3d_mrope":
        raise CheckpointError(
            f"{files.name}: position_embedding_type must be unified_3d_mrope (got {quote(positions)})"
        )
    sigmas = read_sigmas(files.scheduler)
    is_edge = config["hidden_act"] == "relu2"
    stated = files.index.get("distilled_sigmas")  # a modular index repeats the schedule, and diffusers runs that one
    if stated and stated != list(sigmas):
        raise CheckpointError(
            f"{files.name}: distilled_sigmas is {quote(stated)}, but the scheduler's t_list is {quote(list(sigmas))}"
        )
    if sigmas and is_edge:
        raise CheckpointError(f"{files.name} is a distilled Cosmos3-Edge model, for which no recipe is published")
    pixels = files.vae.get("scale_factor_spatial") or 8  # diffusers' default
    uses_karras_sigmas = files.scheduler.get("use_karras_sigmas") and not files.index.get("use_native_flow_schedule")
    profile = EDGE if is_edge else NANO_AND_SUPER
    tasks: tuple[str, ...] = ("text-to-image", "text-to-video", "image-to-video")
    policy = read_policy(files)
    if policy:
        profile = policy_profile(policy)
        tasks = ("image-to-video",)  # with actions: it makes nothing without an image
    return Traits(
        profile=profile,
        tasks=tasks,
        heads=Heads(config["head_dim"], config["num_attention_heads"], config["num_key_value_heads"]),
        layers=(config["num_hidden_layers"],),
        pixels_per_latent=pixels,
        size_step=pixels,  # odd latents are padded
        patch=config["latent_patch_size"],
        frames_per_latent=files.vae.get("scale_factor_temporal") or 4,
        longest_prompt=4096,
        sigmas=sigmas,
        takes_flow_shift=not (sigmas or uses_karras_sigmas),
        modes=list_modes(files, policy),
        trained_for=find_trained_tasks(files.name),
        sound=read_sound_format(files),
        policy=policy,
    )


COSMOS3 = Family(
    name="Cosmos3",
    pipelines=COSMOS3_PIPELINES,
    describe=describe,
    published=(
        "nvidia/Cosmos3-Nano",
        "nvidia/Cosmos3-Super",
        "nvidia/Cosmos3-Super-Text2Image-4Step",
        "nvidia/Cosmos3-Super-Image2Video-4Step",
    ),
    blocks=("layers",),
    attention="self_attn",
    time_embedding=("time_embedder",),
    extras=("use_duration_template", "use_resolution_template", "use_system_prompt", "flow_shift"),
)
