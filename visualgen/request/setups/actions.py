"""Sets up the modes with actions. Forward dynamics finds frames, inverse dynamics actions, and a policy both."""

from collections.abc import Iterator
from dataclasses import replace

from visualgen.checkpoint.profile import Defaults, Shape
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import quote, suggest
from visualgen.media.clips import InputClip
from visualgen.media.images import InputImage, load_whole_image
from visualgen.request.canvas import shrink, shrunk_size
from visualgen.request.domains import DOMAINS, POLICY_WIDTH, Domain, name_of
from visualgen.request.modes import ActionMode, Actions, Chunks
from visualgen.request.params import as_list, read_image_reference
from visualgen.request.setups.common import Setup, Size, StatedRequest, nearest_bucket, rates_differ, read_video, refuse

USUAL_STEPS = 30
USUAL_DOMAIN_COUNT = 32  # what diffusers assumes where config.json is silent


def action_mode(request: StatedRequest) -> ActionMode | None:
    return request.keys.action_mode or ("policy" if request.checkpoint.policy else None)


def uses_state(request: StatedRequest) -> bool:
    if request.keys.use_state is None:
        return request.checkpoint.policy is not None
    return request.keys.use_state


def domain_name(request: StatedRequest) -> str | None:
    keys = request.keys
    policy = request.checkpoint.policy
    if keys.domain_name is not None:
        return keys.domain_name.strip().lower()
    if keys.domain_id is not None:
        return name_of(keys.domain_id)
    return policy.domain_name if policy else None


def find_domain(request: StatedRequest) -> Domain:
    """Look up the request's domain, whose defaults a policy's checkpoint or a small model overrules."""
    name = domain_name(request)
    domain = DOMAINS[name] if name else Domain(request.keys.domain_id or 0, width=None)
    policy = request.checkpoint.policy
    if policy:
        return domain._replace(width=POLICY_WIDTH, chunk_size=policy.chunk_size, fps=policy.fps)
    if request.is_for_small_model:
        return domain._replace(chunk_size=request.defaults.shape.num_frames - 1, fps=request.defaults.frame_rate)
    return domain


def count_domains(checkpoint: Checkpoint) -> int:
    return checkpoint.files.transformer.get("num_embodiment_domains") or USUAL_DOMAIN_COUNT


def fitting_domains(checkpoint: Checkpoint) -> list[str]:
    """List the domains of a fixed width that a checkpoint with an action head can take."""
    if checkpoint.policy:
        return [name for name, domain in DOMAINS.items() if domain.width and name == checkpoint.policy.domain_name]
    most = checkpoint.files.transformer["action_dim"]
    count = count_domains(checkpoint)
    return [name for name, domain in DOMAINS.items() if domain.width and domain.width <= most and domain.id < count]


def advise_domains(checkpoint: Checkpoint) -> str:
    fitting = fitting_domains(checkpoint)
    return f": it can take {', '.join(fitting)}" if fitting else ""


def domain_problems(request: StatedRequest) -> Iterator[str]:
    """Say why the request names no domain that the model has, or has actions of another width."""
    keys = request.keys
    name = domain_name(request)
    if name is None and keys.domain_id is None:
        yield f"action_mode needs a domain: send domain_name, one of {', '.join(DOMAINS)}, or domain_id"
        return
    if name is not None and name not in DOMAINS:
        known = ", ".join(DOMAINS)
        yield f"extra_params.domain_name: {quote(name)} is unknown: choose from {known}{suggest(name, DOMAINS)}"
        return
    domain = find_domain(request)
    count = count_domains(request.checkpoint)
    policy = request.checkpoint.policy
    if keys.domain_id not in (None, domain.id):
        yield f"domain_name and domain_id disagree: {name} is {domain.id} (got {keys.domain_id})"
    elif domain.id >= count and keys.domain_id is None:
        yield f"{request.checkpoint.name} has no weights for {name}{advise_domains(request.checkpoint)}"
    elif domain.id >= count:
        yield f"extra_params.domain_id must be under {count}, the domains that the model has (got {domain.id})"
    elif policy and policy.domain_name in DOMAINS and DOMAINS[policy.domain_name].id != domain.id:
        yield f"{request.checkpoint.name} is a policy for {policy.domain_name} alone (got {name or domain.id})"
    else:
        yield from width_problems(request, domain, name or f"domain {domain.id}")


def action_width(request: StatedRequest, domain: Domain) -> int | None:
    rows = request.keys.action
    return domain.width or request.keys.raw_action_dim or (len(rows[0]) if rows else None)


def width_problems(request: StatedRequest, domain: Domain, name: str) -> Iterator[str]:
    keys = request.keys
    width = action_width(request, domain)
    most = request.checkpoint.files.transformer["action_dim"]
    if request.checkpoint.policy:
        name = f"{request.checkpoint.name} (7 joint positions and a gripper)"
    if width is None:
        yield f"extra_params.raw_action_dim is needed, as the action width of {name} varies"
    elif keys.raw_action_dim not in (None, width):
        yield f"extra_params.raw_action_dim: the action width of {name} is {width} (got {keys.raw_action_dim})"
    elif width > most:
        advice = advise_domains(request.checkpoint)
        yield f"the action width of {name} is {width}, and {request.checkpoint.name} takes {most} at most{advice}"
    for number, row in enumerate(keys.action or ()):
        if len(row) != width:
            yield f"extra_params.action: the action width of {name} is {width}, but row {number} has {len(row)} values"
            break


def action_problems(request: StatedRequest) -> Iterator[str]:
    """Yield the conflicts that show before any picture is read."""
    params = request.params
    keys = request.keys
    mode = action_mode(request)
    step = request.checkpoint.frames_per_latent
    yield from domain_problems(request)
    if mode == "inverse_dynamics" and not params.video_reference:
        yield "inverse_dynamics needs video_reference, the clip whose actions it finds"
    elif not (params.image_reference or params.video_reference):
        yield f"{mode} needs image_reference or video_reference, for its first frame"
    if keys.action_chunk_size and keys.action_chunk_size % step:
        yield (
            f"extra_params.action_chunk_size must be a multiple of {step} (got {keys.action_chunk_size}): "
            "otherwise the last actions have no frames"
        )

    if mode == "policy" and uses_state(request):
        if keys.action is None or len(keys.action) != 1:
            yield "use_state is on, so extra_params.action must be one row: the robot's state"
        if keys.chunked:
            yield "extra_params.chunked: a policy that is told the state cannot roll out, as later states are unknown"
    elif keys.use_state:
        yield f"extra_params.use_state is only for a policy (got {mode})"
    elif mode == "forward_dynamics" and keys.action is None:
        yield "forward_dynamics needs extra_params.action, a row for each step"
    elif mode != "forward_dynamics" and keys.action is not None:
        yield f"extra_params.action: {mode} finds the actions itself. To play these, ask for forward_dynamics"


def choose_canvas(request: StatedRequest, domain: Domain, size: Size) -> Size:
    """Choose the size that the VAE is given: as asked, or else the tier's that is nearest to the input's shape."""
    usual = request.defaults.shape
    tier = request.keys.action_resolution or request.keys.resolution
    if request.is_for_small_model and not tier:
        width = usual.width
        height = usual.height
    else:
        width, height = nearest_bucket(tier or domain.resolution, size)
    return request.params.width or width, request.params.height or height


def count_frames(request: StatedRequest, actions: Actions, video: InputClip | None) -> int:
    """Count the output's frames, which are one more than its actions."""
    in_one_chunk = actions.chunk_size + 1
    if actions.given:
        count = len(actions.given)
        return (min(count, actions.chunk_size) if request.keys.chunked is False else count) + 1
    if actions.mode == "policy":
        return max(request.params.num_frames or in_one_chunk, 2) if request.keys.chunked else in_one_chunk

    assert video
    available = len(range(0, video.num_frames, actions.stride))
    if available < in_one_chunk:
        at_rate = f", taking one in {actions.stride}," if actions.stride > 1 else ""
        refuse(
            [
                f"the video is too short: a chunk of {actions.chunk_size} actions needs {in_one_chunk} frames, and it"
                f"{at_rate} has {available}. Send a longer one, or lower action_chunk_size"
            ]
        )
    return available if request.keys.chunked else in_one_chunk


def sampling_defaults(request: StatedRequest) -> Defaults:
    checkpoint = request.checkpoint
    if checkpoint.policy or checkpoint.distilled:
        return request.defaults
    steps = request.defaults.num_inference_steps if request.is_for_small_model else USUAL_STEPS
    return request.defaults.model_copy(update={"num_inference_steps": steps, "guidance_scale": 1.0})


def output_size(picture: Size, request: StatedRequest) -> Size:
    """Cut the picture down to whole latents."""
    step = request.checkpoint.pixels_per_latent
    width, height = picture
    if min(picture) < step:
        refuse([f"the picture would be {width}x{height} on its canvas, and each side must be {step} or more"])
    return width - width % step, height - height % step


def set_up_actions(request: StatedRequest) -> Setup:
    """Read the picture or the video, and fill in the domain's defaults."""
    params = request.params
    keys = request.keys
    mode = action_mode(request)
    domain = find_domain(request)
    width = action_width(request, domain)
    assert mode and width
    video = read_video(params)
    image = None if video else load_whole_image(read_image_reference(as_list(params.image_reference)[0]))
    source = video or image
    assert source

    frame_rate = params.frame_rate or domain.fps
    stride = 1
    if mode == "inverse_dynamics" and video and video.frame_rate:
        stride = max(round(video.frame_rate / frame_rate), 1)
    canvas = choose_canvas(request, domain, source.size)
    rows = tuple(map(tuple, keys.action or ()))
    actions = Actions(
        mode=mode,
        domain_name=domain_name(request),
        domain_id=domain.id,
        width=width,
        chunk_size=keys.action_chunk_size or domain.chunk_size,
        fps=keys.action_fps or frame_rate,
        given=rows if mode == "forward_dynamics" else None,
        state=rows[0] if mode == "policy" and rows else None,
        picture=shrunk_size(source.size, canvas),
        canvas=canvas,
        stride=stride,
        view_point=keys.view_point,
    )
    frames = count_frames(request, actions, video)
    output_width, output_height = output_size(actions.picture, request)
    shape = Shape(width=output_width, height=output_height, num_frames=frames)
    warnings = [*count_warnings(request, actions, frames), *picture_warnings(request, actions, shape)]
    warnings += video_warnings(actions, video, frames, frame_rate)
    has_rate_warning = request.checkpoint.profile.trained_frame_rate is not None  # in cautions.py
    if actions.domain_name and rates_differ(frame_rate, domain.fps) and not has_rate_warning:
        warnings.append(
            f"the frame rate is {frame_rate:.4g}, and that of {actions.domain_name} is usually {domain.fps:.4g}: "
            "each action is one frame's motion, so check that they are for this rate"
        )
    warnings += unit_warnings(request, actions, frame_rate)
    if actions.given:
        actions = replace(actions, given=actions.given[: frames - 1])
    return Setup(
        shape=shape,
        requested_frames=frames,
        frame_rate=frame_rate,
        defaults=sampling_defaults(request),
        image=fit_image(image, actions, shape) if image else None,
        video=video,
        actions=actions,
        chunks=Chunks.covering(frames, actions.chunk_size + 1, overlap=1),
        warnings=tuple(warnings),
    )


def fit_image(image: InputImage, actions: Actions, shape: Shape) -> InputImage:
    """Shrink the image to its size on the canvas, and note which part of it the output shows."""
    width, height = image.size
    picture_width, picture_height = actions.picture
    shown = (0, 0, round(width * shape.width / picture_width), round(height * shape.height / picture_height))
    return replace(image, pixels=shrink(image.pixels, actions.picture), crop=shown)


def count_warnings(request: StatedRequest, actions: Actions, frames: int) -> Iterator[str]:
    """Warn of actions that are cut or repeated, and of a length that has no effect."""
    size = actions.chunk_size
    steps = frames - 1
    if actions.given and len(actions.given) > steps:
        yield f"only the first {steps} of {len(actions.given)} actions were played, as chunked is false"
    elif actions.given and steps % size:
        yield (
            f"{steps} actions do not fill chunks of {size}, so the last was repeated {-steps % size} times. "
            "The frames of those repeats are left out"
        )
    if request.params.num_frames not in (None, steps, frames):  # scripts for vLLM-Omni send either
        yield f"num_frames has no effect: {steps} actions go with {frames} frames"


def picture_warnings(request: StatedRequest, actions: Actions, shape: Shape) -> Iterator[str]:
    """Say why the output is not of the size that was asked for."""
    params = request.params
    if (params.width or params.height) and (shape.width, shape.height) != actions.canvas:
        width, height = actions.canvas
        yield (
            f"the output is {shape.width}x{shape.height}, as with actions the size of {width}x{height} is a canvas: "
            "the picture keeps its shape, and is never enlarged"
        )


def video_warnings(actions: Actions, video: InputClip | None, frames: int, frame_rate: float) -> Iterator[str]:
    """Warn of a video that is not read to its end, or not at the rate that the actions are for."""
    if video is None:
        return
    if actions.mode != "inverse_dynamics":
        if video.num_frames > 1:
            yield f"{actions.mode} starts from the video's first frame, and does not read the others"
        return
    read = (frames - 1) * actions.stride + 1
    if video.num_frames - read >= actions.stride:
        yield f"only the first {read} of the video's {video.num_frames} frames were read: set chunked to read them all"
    if video.frame_rate and rates_differ(video.frame_rate / actions.stride, frame_rate):
        yield uneven_rate_warning(video.frame_rate, actions.stride, frame_rate)


def uneven_rate_warning(video_rate: float, stride: int, frame_rate: float) -> str:
    return (
        f"the video has {video_rate:.4g} frames a second, so each action spans {stride / video_rate:.3g} s, where the "
        f"model expects {1 / frame_rate:.3g}: convert the video, or set the frame rate to {video_rate / stride:.4g}"
    )


def unit_warnings(request: StatedRequest, actions: Actions, frame_rate: float) -> Iterator[str]:
    if actions.given and not request.is_for_small_model:
        import numpy as np

        from visualgen.request.units import wire_warnings

        yield from wire_warnings(actions.domain_name, np.array(actions.given), frame_rate)
