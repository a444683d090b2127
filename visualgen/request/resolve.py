"""`resolve` turns a request into a `Plan`. It is the one place that fills in defaults and refuses conflicts.

A `*_problems` function yields reasons to refuse the request, and a `*_warnings` function lines for its receipt.
"""

import dataclasses
import math
import secrets
from collections.abc import Iterator

from visualgen.checkpoint.profile import Defaults, Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.config import ParallelConfig
from visualgen.errors import RequestError, quote
from visualgen.media.images import InputImage, is_video, load_image
from visualgen.request import prompts
from visualgen.request.extras import Extras, find_problems, read_extras
from visualgen.request.params import VisualGenParams, as_list, read_reference
from visualgen.request.plan import Plan
from visualgen.request.prompts import TEXT_RULE, Templates

MAX_STEPS = 500
MAX_GUIDANCE = 1000
MIN_FRAME_RATE = 0.1
MAX_FRAME_RATE = 120
NOTABLE_CROP = 0.05  # losing more than this share of the input image gets a warning
BYTE_ORDER_MARK = "\ufeff"  # open(path).read() keeps a file's
NO_VIDEO_INPUT = "video_reference: not built yet: video-to-video"


def resolve(
    prompt: str, params: VisualGenParams, checkpoint: Checkpoint, parallel: ParallelConfig | None = None
) -> Plan:
    """Fill in the request's defaults, or raise RequestError with a line for each of its problems."""
    prompt = prompt.removeprefix(BYTE_ORDER_MARK)
    extras = read_extras(params.extra_params or {}, checkpoint)
    defaults = defaults_for(checkpoint, extras.output_type)
    requested = requested_shape(params, extras, defaults)
    shape = round_down_frames(requested, checkpoint)

    problems = list(find_problems(params.extra_params or {}, checkpoint))
    problems += sampling_problems(params, checkpoint)
    problems += shape_problems(shape, checkpoint)
    problems += input_problems(params, extras, checkpoint)
    problems += image_problems(params, extras, requested.num_frames, checkpoint)
    if parallel:
        problems += split_problems(shape, checkpoint, parallel)
    problems += text_problems(prompt=prompt, negative_prompt=params.negative_prompt)
    refuse(problems)

    frame_rate = params.frame_rate or defaults.frame_rate
    guidance = params.guidance_scale or defaults.guidance_scale
    negative = choose_negative_prompt(params, extras, guidance, checkpoint)
    templates = Templates(
        output_type=extras.output_type,
        width=shape.width,
        height=shape.height,
        num_frames=requested.num_frames,
        frame_rate=frame_rate,
        duration=extras.use_duration_template,
        resolution=extras.use_resolution_template,
    )
    plan = Plan(
        output_type=extras.output_type,
        prompt=prompt,
        negative_prompt=negative,
        width=shape.width,
        height=shape.height,
        num_frames=shape.num_frames,
        requested_frames=requested.num_frames,
        frame_rate=frame_rate,
        num_inference_steps=params.num_inference_steps or defaults.num_inference_steps,
        guidance_scale=guidance,
        guidance_scale_2=choose_second_guidance(extras, guidance, checkpoint),
        guidance_interval=defaults.guidance_interval,
        flow_shift=choose_flow_shift(extras, defaults, checkpoint),
        seed=secrets.randbits(63) if params.seed is None else params.seed,
        max_sequence_length=params.max_sequence_length or checkpoint.longest_prompt,
        use_duration_template=extras.use_duration_template,
        use_resolution_template=extras.use_resolution_template,
        use_system_prompt=uses_system_prompt(extras, checkpoint),
        use_guardrails=extras.use_guardrails,
        prompt_text=templates.prompt(prompt) if checkpoint.is_cosmos3 else prompt,
        negative_text=templates.plain(negative) if checkpoint.is_cosmos3 else negative,
        text_rule=TEXT_RULE,
        image=read_image(params, shape),
        warnings=(),
    )
    return dataclasses.replace(plan, warnings=find_warnings(plan, params, extras, templates, checkpoint))


def defaults_for(checkpoint: Checkpoint, output_type: str) -> Defaults:
    """Look up the checkpoint's defaults. A distilled one has a fixed schedule, and guidance trained in."""
    defaults = checkpoint.profile.image if output_type == "image" else checkpoint.profile.video
    if not checkpoint.distilled:
        return defaults
    fixed = {
        "num_inference_steps": len(checkpoint.sigmas),
        "guidance_scale": 1.0,
        "guidance_interval": (0, 1000),
        "flow_shift": None,
    }
    return defaults.model_copy(update=fixed)


def requested_shape(params: VisualGenParams, extras: Extras, defaults: Defaults) -> Shape:
    width = params.width or defaults.shape.width
    height = params.height or defaults.shape.height
    if extras.output_type == "image":
        return Shape(width=width, height=height, num_frames=1)
    return Shape(width=width, height=height, num_frames=params.num_frames or defaults.shape.num_frames)


def round_down_frames(shape: Shape, checkpoint: Checkpoint) -> Shape:
    """Shorten a clip to what the VAE can make: one frame, and then whole latents."""
    left_over = (shape.num_frames - 1) % checkpoint.frames_per_latent
    return Shape(width=shape.width, height=shape.height, num_frames=shape.num_frames - left_over)


def choose_negative_prompt(params: VisualGenParams, extras: Extras, guidance: float, checkpoint: Checkpoint) -> str:
    if params.negative_prompt is not None:
        return params.negative_prompt.removeprefix(BYTE_ORDER_MARK)
    if checkpoint.is_cosmos3 and extras.output_type == "video" and guidance != 1:
        return prompts.default_negative_prompt()
    return checkpoint.family.default_negative_prompt


def choose_second_guidance(extras: Extras, guidance: float, checkpoint: Checkpoint) -> float | None:
    """Choose the guidance of the low-noise transformer, or None if the model has only one."""
    if len(checkpoint.files.denoisers) > 1:
        return extras.guidance_scale_2 or guidance
    return None


def choose_flow_shift(extras: Extras, defaults: Defaults, checkpoint: Checkpoint) -> float:
    chosen = extras.flow_shift or defaults.flow_shift
    if chosen and checkpoint.takes_flow_shift:
        return float(chosen)
    return float(checkpoint.files.scheduler.get("flow_shift") or 1)


def uses_system_prompt(extras: Extras, checkpoint: Checkpoint) -> bool:
    if extras.use_system_prompt is None:
        return bool(checkpoint.files.index.get("default_use_system_prompt"))
    return extras.use_system_prompt


def read_image(params: VisualGenParams, shape: Shape) -> InputImage | None:
    """Read the first frame, if the request has one, and fit it to the shape."""
    references = as_list(params.image_reference)
    if not references:
        return None
    data = read_reference(references[0])
    if is_video(data):
        refuse([f"the reference is a video, not an image; {NO_VIDEO_INPUT}"])
    return load_image(data, shape.width, shape.height)


def refuse(problems: list[str]) -> None:
    """Raise RequestError with a line for each problem, if there are any."""
    if problems:
        raise RequestError("Parameter validation failed:" + "".join(f"\n  - {problem}" for problem in problems))


def sampling_problems(params: VisualGenParams, checkpoint: Checkpoint) -> Iterator[str]:
    """Yield what is wrong with the steps, the guidance, the frame rate and the prompt's length."""
    steps = params.num_inference_steps
    guidance = params.guidance_scale
    length = params.max_sequence_length
    fixed = len(checkpoint.sigmas)
    distilled = f"{checkpoint.name} is a distilled Cosmos3 checkpoint"
    if fixed and steps not in (None, fixed):
        yield f"{distilled} with a fixed schedule: num_inference_steps must be {fixed} or left unset (got {steps})"
    elif steps and steps > MAX_STEPS:
        yield f"num_inference_steps can be {MAX_STEPS} at most (got {steps})"
    if fixed and guidance not in (None, 1.0):
        yield f"{distilled} with guidance trained in: guidance_scale must be 1.0 or left unset (got {guidance})"
    elif guidance and guidance > MAX_GUIDANCE:
        yield f"guidance_scale can be {MAX_GUIDANCE} at most (got {guidance})"
    if params.frame_rate and not MIN_FRAME_RATE <= params.frame_rate <= MAX_FRAME_RATE:
        yield f"frame_rate must be from {MIN_FRAME_RATE} to {MAX_FRAME_RATE} (got {params.frame_rate})"
    if length and length < 3:
        yield f"max_sequence_length must be 3 or more, as 2 tokens end a prompt (got {length})"
    if not checkpoint.is_cosmos3:
        family = checkpoint.family.name
        if length and length > checkpoint.longest_prompt:
            yield f"max_sequence_length can be {checkpoint.longest_prompt} at most (got {length})"
        if guidance and guidance < 1 and checkpoint.guidance == "negative prompt":
            yield f"guidance_scale must be 1 or more, as {family} is unguided below that (got {guidance})"
    if params.num_images_per_prompt > 1:
        yield "num_images_per_prompt must be 1, as one is made at a time: call once for each seed"


def shape_problems(shape: Shape, checkpoint: Checkpoint) -> Iterator[str]:
    largest = checkpoint.profile.largest
    step = checkpoint.size_step
    if shape.width > largest.width or shape.height > largest.height or shape.num_frames > largest.num_frames:
        yield f"{shape} is beyond the limit of {checkpoint.name}, which is {largest}"
    elif shape.width % step or shape.height % step:
        sides = (shape.width, shape.height)
        below = "x".join(str(max(side // step, 1) * step) for side in sides)
        above = "x".join(str(math.ceil(side / step) * step) for side in sides)
        nearest = below if below == above else f"{below} or {above}"
        yield f"width and height must be multiples of {step} (got {shape.width}x{shape.height}): try {nearest}"


def input_problems(params: VisualGenParams, extras: Extras, checkpoint: Checkpoint) -> Iterator[str]:
    """Name each task, input or output that the model does not have."""
    task = "image-to-video" if params.image_reference else f"text-to-{extras.output_type}"
    if task not in checkpoint.tasks:
        yield f"this is {task}, and {checkpoint.name} does only {' and '.join(checkpoint.tasks)}"
    if params.video_reference:
        yield NO_VIDEO_INPUT
    if params.audio_reference:
        yield f"audio_reference: {checkpoint.family.name} takes no sound as input"
    if extras.enable_audio and extras.output_type == "video":
        yield "extra_params.enable_audio: not built yet: sound, so no audio tower is loaded"


def image_problems(params: VisualGenParams, extras: Extras, frames: int, checkpoint: Checkpoint) -> Iterator[str]:
    """Say why the request's image cannot start a clip of that many frames."""
    images = as_list(params.image_reference)
    if not images:
        return
    family = checkpoint.family.name
    least_frames = checkpoint.frames_per_latent + 1
    if len(images) > 1:
        yield f"image_reference: {family} takes one image (got {len(images)})"
    if any(image.role == "last_frame" for image in images):
        yield "image_reference: the clip starts from the image, so its role cannot be last_frame"
    if extras.output_type == "image":
        advice = "; it can start a video from one" if "image-to-video" in checkpoint.tasks else ""
        yield f"image_reference: {family} cannot edit an image{advice}"
    elif frames < least_frames:
        yield f"image_reference needs num_frames of {least_frames} or more (got {frames})"
    if checkpoint.files.transformer.get("image_dim") and params.max_sequence_length not in (None, 512):
        yield "max_sequence_length must be 512, as this model finds its image's tokens by counting back from there"


def split_problems(shape: Shape, checkpoint: Checkpoint, parallel: ParallelConfig) -> Iterator[str]:
    """Say why the shape is too small to split among the ranks."""
    token_ranks = parallel.sequence_ranks
    if parallel.tp_layout == "token_sharded":
        token_ranks *= parallel.tp_size
    tokens = math.prod(checkpoint.token_grid(shape.num_frames, shape.height, shape.width))
    if token_ranks > 1 and tokens < token_ranks:
        yield f"{shape} has {tokens} tokens, too few to share among {token_ranks} ranks"

    strips = parallel.parallel_vae_size
    side = parallel.parallel_vae_split_dim
    least_pixels = strips * checkpoint.pixels_per_latent
    if strips > 1 and getattr(shape, side) < least_pixels:
        yield f"{side} must be {least_pixels} or more, as parallel_vae_size is {strips}"


def text_problems(**texts: str | None) -> Iterator[str]:
    for field, text in texts.items():
        if not text:
            continue
        if len(text) > prompts.MAX_PROMPT_CHARACTERS:
            yield f"{field} has {len(text):,} characters; the limit is {prompts.MAX_PROMPT_CHARACTERS:,}"
        elif text.encode(errors="ignore").decode() != text:
            yield f"{field} is not valid Unicode: it holds half of a surrogate pair"


def find_warnings(
    plan: Plan, params: VisualGenParams, extras: Extras, templates: Templates, checkpoint: Checkpoint
) -> tuple[str, ...]:
    """Name everything in the request that was changed or ignored, or that looks like a mistake."""
    warnings = list(body_warnings(prompt=plan.prompt, negative_prompt=plan.negative_prompt))
    if checkpoint.is_cosmos3:
        warnings += json_warnings(plan.prompt, templates)
    warnings += length_warnings(plan, params, extras, checkpoint)
    warnings += sampling_warnings(plan, params, extras, checkpoint)
    warnings += size_warnings(plan, checkpoint)
    return tuple(warnings)


def body_warnings(**texts: str) -> Iterator[str]:
    """Warn of a text that is a whole request. Like trtllm-serve, we still give all of it to the model."""
    for field, text in texts.items():
        body = prompts.request_body_in(text)
        if body:
            yield (
                f"the {field} looks like a whole request, with the keys {quote(list(body))}. The model reads all of "
                "it as text, and none of it is a setting: send its fields one by one"
            )


def json_warnings(prompt: str, templates: Templates) -> Iterator[str]:
    """Warn of a JSON prompt that is broken, or that states another length or size than the request."""
    try:
        document = prompts.as_object(prompt)
    except ValueError as error:
        yield f"the prompt starts like JSON but was read as plain text: {error}"
        return
    disagreements = list(templates.disagreements(document or {}))
    if disagreements:
        yield (
            f"the prompt says {'; '.join(disagreements)}. The model reads the prompt's values, but the request "
            "sets the output's: change them, or remove those keys"
        )


def length_warnings(plan: Plan, params: VisualGenParams, extras: Extras, checkpoint: Checkpoint) -> Iterator[str]:
    """Warn of a clip that was shortened, and of a clip's settings in a request for an image."""
    if plan.output_type == "image":
        if params.num_frames not in (None, 1):
            yield "num_frames has no effect on an image"
        if params.frame_rate:
            yield "frame_rate has no effect on an image"
        if extras.enable_audio:
            yield "enable_audio has no effect on an image"
    elif plan.requested_frames != plan.num_frames:
        rule = f"clips have {checkpoint.frames_per_latent}k+1 frames"
        yield f"num_frames was lowered from {plan.requested_frames} to {plan.num_frames}, as {rule}"


def sampling_warnings(plan: Plan, params: VisualGenParams, extras: Extras, checkpoint: Checkpoint) -> Iterator[str]:
    if params.negative_prompt and checkpoint.guidance != "negative prompt":
        yield f"negative_prompt has no effect, as {checkpoint.name} makes no negative pass"
    elif params.negative_prompt and plan.guidance_scale == 1:
        yield "negative_prompt has no effect, as guidance_scale is 1.0"
    if checkpoint.guidance == "none" and plan.guidance_scale != 1:
        yield f"guidance_scale has no effect, as {checkpoint.name} takes no guidance"
    if extras.guidance_scale_2 and (plan.guidance_scale_2 is None or plan.guidance_scale == 1):
        yield "guidance_scale_2 has no effect without a second transformer and a guidance_scale above 1"
    if extras.flow_shift not in (None, plan.flow_shift):
        yield f"flow_shift has no effect, as the schedule of {checkpoint.name} does not use it"


def size_warnings(plan: Plan, checkpoint: Checkpoint) -> Iterator[str]:
    """Warn of a shape that the model was not trained on, and of an input image that lost much to cropping."""
    trained_shapes = checkpoint.profile.trained_shapes
    if trained_shapes and plan.shape not in trained_shapes:
        trained = " and ".join(map(str, trained_shapes))
        yield f"{checkpoint.name} was trained on {trained}, so {plan.shape} may look wrong"
    if plan.image:
        width, height = plan.image.size
        left, top, right, bottom = plan.image.crop
        lost = 1 - (right - left) * (bottom - top) / (width * height)
        if lost > NOTABLE_CROP:
            yield f"{lost:.0%} of the {width}x{height} image was cropped away to fill {plan.width}x{plan.height}"
