"""`resolve`: the one place that fills in defaults and refuses conflicts."""

import dataclasses
import math
import secrets
from collections.abc import Iterator
from typing import Any

from visualgen.checkpoint.profile import Defaults, Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import ParallelConfig
from visualgen.errors import RequestError, quote
from visualgen.media.images import InputImage, is_video, load_image
from visualgen.request import extras as extra_params
from visualgen.request import prompts
from visualgen.request.params import VisualGenParams, as_list, read_reference
from visualgen.request.plan import Plan
from visualgen.request.prompts import TEXT_RULE, Templates

MAX_STEPS = 500
MAX_GUIDANCE = 1000
FRAME_RATES = (0.1, 120)
NO_VIDEO_INPUT = "video_reference: not built yet: video-to-video"


def refuse(problems: list[str]) -> None:
    if problems:
        raise RequestError("Parameter validation failed:" + "".join(f"\n  - {problem}" for problem in problems))


def defaults_for(checkpoint: Checkpoint, output_type: str) -> Defaults:
    defaults = checkpoint.profile.image if output_type == "image" else checkpoint.profile.video
    if checkpoint.distilled:
        fixed = {"num_inference_steps": len(checkpoint.sigmas), "guidance_scale": 1.0, "guidance_interval": (0, 1000)}
        return defaults.model_copy(update=fixed | {"flow_shift": None})
    return defaults


def shape_problems(shape: Shape, checkpoint: Checkpoint) -> Iterator[str]:
    largest, step = checkpoint.profile.largest, checkpoint.size_step
    if shape.width > largest.width or shape.height > largest.height or shape.num_frames > largest.num_frames:
        yield f"{shape} is beyond the limit of {checkpoint.name}, which is {largest}"
    elif shape.width % step or shape.height % step:
        below = [max(side - side % step, step) for side in (shape.width, shape.height)]
        above = [side + -side % step for side in (shape.width, shape.height)]
        nearest = " or ".join(dict.fromkeys(f"{width}x{height}" for width, height in (below, above)))
        yield f"width and height must be multiples of {step} (got {shape.width}x{shape.height}): try {nearest}"


def split_problems(shape: Shape, checkpoint: Checkpoint, parallel: ParallelConfig) -> Iterator[str]:
    sides = shape.num_frames, shape.height, shape.width
    sharing = parallel.sequence_ranks * (parallel.tp_size if parallel.tp_layout == "token_sharded" else 1)
    if sharing > 1 and (tokens := math.prod(checkpoint.token_grid(*sides))) < sharing:
        yield f"{shape} has {tokens} tokens, too few to share among {sharing} ranks"
    strips, side = parallel.parallel_vae_size, parallel.parallel_vae_split_dim
    if strips > 1 and getattr(shape, side) < strips * checkpoint.pixels_per_latent:
        yield f"{side} must be {strips * checkpoint.pixels_per_latent} or more, as parallel_vae_size is {strips}"


def sampling_problems(params: VisualGenParams, checkpoint: Checkpoint) -> Iterator[str]:
    steps, guidance, fixed = params.num_inference_steps, params.guidance_scale, len(checkpoint.sigmas)
    distilled = f"{checkpoint.name} is a distilled Cosmos3 checkpoint"
    if fixed and steps not in (None, fixed):
        yield f"{distilled} with a fixed schedule: num_inference_steps must be {fixed} or left unset (got {steps})"
    elif steps and steps > MAX_STEPS:
        yield f"num_inference_steps can be {MAX_STEPS} at most (got {steps})"
    if fixed and guidance not in (None, 1.0):
        yield f"{distilled} with guidance trained in: guidance_scale must be 1.0 or left unset (got {guidance})"
    elif guidance and guidance > MAX_GUIDANCE:
        yield f"guidance_scale can be {MAX_GUIDANCE} at most (got {guidance})"
    if params.frame_rate and not FRAME_RATES[0] <= params.frame_rate <= FRAME_RATES[1]:
        yield f"frame_rate must be from {FRAME_RATES[0]} to {FRAME_RATES[1]} (got {params.frame_rate})"
    if params.max_sequence_length and params.max_sequence_length < 3:
        yield f"max_sequence_length must be 3 or more, as 2 tokens end a prompt (got {params.max_sequence_length})"
    if not checkpoint.is_cosmos3 and (params.max_sequence_length or 0) > checkpoint.longest_prompt:
        yield f"max_sequence_length can be {checkpoint.longest_prompt} at most (got {params.max_sequence_length})"
    if not checkpoint.is_cosmos3 and checkpoint.guidance == "negative prompt" and (guidance or 1) < 1:
        yield f"guidance_scale must be 1 or more, as {checkpoint.family.name} is unguided below that (got {guidance})"
    if params.num_images_per_prompt > 1:
        yield "num_images_per_prompt must be 1, as one is made at a time: call once for each seed"


def input_problems(params: VisualGenParams, extras: dict[str, Any], frames: int, model: Checkpoint) -> Iterator[str]:
    images, family, least_frames = as_list(params.image_reference), model.family.name, model.frames_per_latent + 1
    task = "image-to-video" if images else f"text-to-{extras['output_type']}"
    if task not in model.tasks and extras["output_type"] in ("image", "video"):
        yield f"this is {task}, and {model.name} does only {' and '.join(model.tasks)}"
    if params.video_reference:
        yield NO_VIDEO_INPUT
    if params.audio_reference:
        yield f"audio_reference: {family} takes no sound as input"
    if extras["enable_audio"] and extras["output_type"] == "video":
        yield "extra_params.enable_audio: not built yet: sound, so no audio tower is loaded"
    if len(images) > 1:
        yield f"image_reference: {family} takes one image (got {len(images)})"
    if any(image.role == "last_frame" for image in images):
        yield "image_reference: the clip starts from the image, so its role cannot be last_frame"
    if images and extras["output_type"] == "image":
        yield f"image_reference: {family} cannot edit an image" + "; it can start a video from one" * (
            task in model.tasks
        )
    elif images and frames < least_frames:
        yield f"image_reference needs num_frames of {least_frames} or more (got {frames})"
    if images and model.files.transformer.get("image_dim") and params.max_sequence_length not in (None, 512):
        yield "max_sequence_length must be 512, as this model finds its image's tokens by counting back from there"


def text_problems(**texts: str | None) -> Iterator[str]:
    for field, text in texts.items():
        if text and len(text) > prompts.MAX_PROMPT_CHARACTERS:
            yield f"{field} has {len(text):,} characters; the limit is {prompts.MAX_PROMPT_CHARACTERS:,}"
        elif text and text.encode(errors="ignore").decode() != text:
            yield f"{field} is not valid Unicode: it holds half of a surrogate pair"


def body_warnings(**texts: str) -> Iterator[str]:
    """Upstream gives such a text to the model whole, and so do we: only a file is known to be a request."""
    for field, text in texts.items():
        if body := prompts.request_body_in(text):
            yield (
                f"the {field} looks like a whole request, with the keys {quote(list(body))}. The model reads all of "
                "it as text, and none of it is a setting: send its fields one by one"
            )


def json_warnings(prompt: str, templates: Templates) -> Iterator[str]:
    try:
        document = prompts.as_object(prompt)
    except ValueError as error:
        yield f"the prompt starts like JSON but was read as plain text: {error}"
        return
    if disagreements := list(templates.disagreements(document or {})):
        yield (
            f"the prompt says {'; '.join(disagreements)}. The model reads the prompt's values, but the request "
            "sets the output's: change them, or remove those keys"
        )


def read_image(params: VisualGenParams, shape: Shape) -> InputImage | None:
    for reference in as_list(params.image_reference):
        data = read_reference(reference)
        refuse([f"the reference is a video, not an image; {NO_VIDEO_INPUT}"] if is_video(data) else [])
        return load_image(data, shape.width, shape.height)
    return None


def find_warnings(plan: Plan, params: VisualGenParams, extras: dict[str, Any], checkpoint: Checkpoint) -> Iterator[str]:
    profile, shape = checkpoint.profile, plan.shape
    if plan.output_type == "image":
        unused = {
            "num_frames": params.num_frames not in (None, 1),
            "frame_rate": params.frame_rate,
            "enable_audio": extras["enable_audio"],
        }
        yield from (f"{name} has no effect on an image" for name, given in unused.items() if given)
    elif (asked := params.num_frames or profile.video.shape.num_frames) != plan.num_frames:
        rule = f"clips have {checkpoint.frames_per_latent}k+1 frames"
        yield f"num_frames was lowered from {asked} to {plan.num_frames}, as {rule}"
    if params.negative_prompt and checkpoint.guidance != "negative prompt":
        yield f"negative_prompt has no effect, as {checkpoint.name} makes no negative pass"
    elif params.negative_prompt and plan.guidance_scale == 1:
        yield "negative_prompt has no effect, as guidance_scale is 1.0"
    if checkpoint.guidance == "none" and plan.guidance_scale != 1:
        yield f"guidance_scale has no effect, as {checkpoint.name} takes no guidance"
    if extras["guidance_scale_2"] and (plan.guidance_scale_2 is None or plan.guidance_scale == 1):
        yield "guidance_scale_2 has no effect without a second transformer and a guidance_scale above 1"
    if extras["flow_shift"] not in (None, plan.flow_shift):
        yield f"flow_shift has no effect, as the schedule of {checkpoint.name} does not use it"
    if profile.trained_shapes and shape not in profile.trained_shapes:
        trained = " and ".join(map(str, profile.trained_shapes))
        yield f"{checkpoint.name} was trained on {trained}, so {shape} may look wrong"
    if plan.image:
        (width, height), (left, top, right, bottom) = plan.image.size, plan.image.crop
        if (lost := 1 - (right - left) * (bottom - top) / (width * height)) > 0.05:
            yield f"{lost:.0%} of the {width}x{height} image was cropped away to fill {plan.width}x{plan.height}"


def resolve(
    prompt: str, params: VisualGenParams, checkpoint: Checkpoint, parallel: ParallelConfig | None = None
) -> Plan:
    """Raises RequestError with a line for each problem."""
    prompt = prompt.removeprefix("\ufeff")  # open(path).read() keeps a file's byte-order mark
    problems = list(extra_params.find_problems(params.extra_params or {}, checkpoint))
    extras = extra_params.with_defaults(params.extra_params or {}, checkpoint)
    is_image = extras["output_type"] == "image"
    defaults = defaults_for(checkpoint, extras["output_type"])
    asked_frames = 1 if is_image else params.num_frames or defaults.shape.num_frames
    shape = Shape(
        width=params.width or defaults.shape.width,
        height=params.height or defaults.shape.height,
        num_frames=asked_frames - (asked_frames - 1) % checkpoint.frames_per_latent,
    )
    problems += sampling_problems(params, checkpoint)
    problems += shape_problems(shape, checkpoint)
    problems += input_problems(params, extras, asked_frames, checkpoint)
    problems += split_problems(shape, checkpoint, parallel) if parallel else ()
    problems += text_problems(prompt=prompt, negative_prompt=params.negative_prompt)
    refuse(problems)

    frame_rate, guidance = params.frame_rate or defaults.frame_rate, params.guidance_scale or defaults.guidance_scale
    templates = Templates(
        *(extras["output_type"], shape.width, shape.height, asked_frames, frame_rate),
        duration=bool(extras["use_duration_template"]),
        resolution=bool(extras["use_resolution_template"]),
    )
    negative = params.negative_prompt and params.negative_prompt.removeprefix("\ufeff")
    if negative is None:
        built_in = checkpoint.is_cosmos3 and not is_image and guidance != 1
        negative = prompts.default_negative_prompt() if built_in else checkpoint.family.default_negative_prompt
    warnings = list(body_warnings(prompt=prompt, negative_prompt=negative))
    if checkpoint.is_cosmos3:
        warnings += json_warnings(prompt, templates)
    shift = extras["flow_shift"] or defaults.flow_shift if checkpoint.takes_flow_shift else None
    system = extras["use_system_prompt"]
    plan = Plan(
        output_type=extras["output_type"],
        prompt=prompt,
        negative_prompt=negative,
        **dict(shape),
        requested_frames=asked_frames,
        frame_rate=frame_rate,
        num_inference_steps=params.num_inference_steps or defaults.num_inference_steps,
        guidance_scale=guidance,
        guidance_interval=defaults.guidance_interval,
        flow_shift=float(shift or checkpoint.files.scheduler.get("flow_shift") or 1),
        seed=secrets.randbits(63) if params.seed is None else params.seed,
        max_sequence_length=params.max_sequence_length or checkpoint.longest_prompt,
        use_duration_template=templates.duration,
        use_resolution_template=templates.resolution,
        use_system_prompt=bool(checkpoint.files.index.get("default_use_system_prompt")) if system is None else system,
        use_guardrails=extras["use_guardrails"],
        prompt_text=templates.prompt(prompt) if checkpoint.is_cosmos3 else prompt,
        negative_text=templates.plain(negative) if checkpoint.is_cosmos3 else negative,
        image=read_image(params, shape),
        warnings=(),
        guidance_scale_2=extras["guidance_scale_2"] or guidance if len(checkpoint.files.denoisers) > 1 else None,
        text_rule=TEXT_RULE,
    )
    return dataclasses.replace(plan, warnings=(*warnings, *find_warnings(plan, params, extras, checkpoint)))
