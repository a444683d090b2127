"""Makes the file in this process. Each mode asks for what the client's call of that mode would ask of a server."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import Progress

from visualgen.cli.common import warn
from visualgen.cli.generating.request import FinishedFile
from visualgen.cli.generating.resume import kept_chunks
from visualgen.client.bodies import check_positive, take_length
from visualgen.client.extend import count_opening_frames
from visualgen.client.file_request import FileRequest
from visualgen.client.sources import open_ending, open_source
from visualgen.errors import RequestError
from visualgen.files import write_atomically
from visualgen.media.clips import FALLBACK_RATE
from visualgen.request.domains import DOMAINS, name_of
from visualgen.request.like_clip import like_clip, whole_inverse_dynamics, whole_transfer
from visualgen.request.named_files import with_references
from visualgen.request.params import MediaRef, VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.service import Service
from visualgen.request.units import ActionSpace, action_space, find_domain
from visualgen.server.wire import seconds_to_frames

if TYPE_CHECKING:
    from visualgen.engine.executor import Generation
    from visualgen.models.outputs import Step

ASSUMED_RATE = f"the clip has no frame rate, so {FALLBACK_RATE:g} was assumed: set --fps"


def admit(request: FileRequest, service: Service, warnings: tuple[str, ...] = ()) -> Plan:
    """Resolve and screen the request as it stands, with its files."""
    references = {role: MediaRef(str(path), "path") for role, path in request.files.items()}
    references |= {role: MediaRef(data, "bytes") for role, data in request.clips.items()}
    try:
        params = VisualGenParams(**with_references(request.fields, references))
    except ValueError as error:
        raise RequestError(str(error)) from None
    plan = service.admit(request.prompt, params)
    return replace(plan, warnings=tuple(dict.fromkeys([*warnings, *plan.warnings])))


def with_fields(request: FileRequest, **fields: Any) -> FileRequest:
    return replace(request, fields=request.fields | fields)


def with_length(request: FileRequest, frame_rate: float, opening: int = 0) -> FileRequest:
    """Turn --seconds into frames, after the `opening` ones that are given, and let the clip run to several chunks."""
    length = {"num_frames": request.fields.get("num_frames"), "seconds": request.seconds}
    frames = take_length({name: value for name, value in length.items() if value is not None}, frame_rate, opening)
    return request if frames is None else with_fields(request, num_frames=frames).with_extras(chunked=True)


def plan_continuation(request: FileRequest, service: Service) -> Plan:
    """Plan a clip that goes on from its video's end. Of a large video only that end is read."""
    opening = count_opening_frames(request.fields)
    source = open_ending(request.files["video"], opening)
    request = replace(
        request, fields=like_clip(request.fields, source, service.checkpoint), clips={"video": source.data}
    )
    warnings: tuple[str, ...] = ()
    if "frame_rate" not in request.fields:
        request = with_fields(request, frame_rate=FALLBACK_RATE)
        warnings = (ASSUMED_RATE,)
    return admit(with_length(request, request.fields["frame_rate"], opening), service, warnings)


def plan_transfer(request: FileRequest, service: Service) -> Plan:
    """Plan a transfer of the whole video, at its own rate, unless the user has named a length."""
    roles = [role for role in ("video", *request.hints) if role in request.files]
    clips = {role: open_source(request.files[role], role) for role in roles}
    request = replace(request, clips={role: clip.data for role, clip in clips.items()})
    if clips:
        request = replace(request, fields=like_clip(request.fields, clips[roles[0]], service.checkpoint))
    warnings: tuple[str, ...] = ()
    if request.seconds is not None and "frame_rate" not in request.fields:
        request = with_fields(request, frame_rate=FALLBACK_RATE)
        warnings = (ASSUMED_RATE,)
    request = with_length(request, request.fields.get("frame_rate", FALLBACK_RATE))
    return admit(replace(request, fields=whole_transfer(request.fields)), service, warnings)


def space_for(request: FileRequest, domain_name: str | None, width: int) -> ActionSpace:
    return action_space(domain_name, width=width, **request.units._asdict())


def plan_forward_dynamics(request: FileRequest, service: Service) -> tuple[Plan, ActionSpace]:
    """Scale the given actions to the model's units, and plan to play them all."""
    assert request.rows is not None and request.table
    name = request.extras.get("domain_name")
    if name is None and "domain_id" not in request.extras:
        raise RequestError(f"name the robot or vehicle with --domain: one of {', '.join(DOMAINS)}")
    name = name or name_of(request.extras["domain_id"])
    usual_width = DOMAINS[find_domain(name)].width if name else None
    space = space_for(request, name, request.extras.get("raw_action_dim") or usual_width or request.rows.shape[1])
    frame_rate = request.fields.get("frame_rate") or service.checkpoint.profile.trained_frame_rate
    given = space.table_to_model(request.table, frame_rate)
    return admit(request.with_extras(action=given.rows.tolist()), service, tuple(given.warnings)), space


def plan_inverse_dynamics(request: FileRequest, service: Service) -> Plan:
    """Plan to read the whole video. One that is shorter than its domain's chunk gets shorter chunks."""
    source = open_source(request.files["video"], "video")
    request = replace(request, clips={"video": source.data}).with_extras(chunked=True)
    extras, warnings = whole_inverse_dynamics(
        request.extras, service.checkpoint, lambda extras: admit(with_fields(request, extra_params=extras), service)
    )
    return admit(with_fields(request, extra_params=extras), service, warnings)


def plan_policy(request: FileRequest, service: Service) -> Plan:
    """Plan one chunk of a policy, or a rollout if the user has named a length."""
    if request.rows is not None:
        request = request.with_extras(use_state=True, action=request.rows.tolist())
    if not request.has_length:
        return admit(request, service)
    frame_rate = admit(request, service).frame_rate  # the domain's, unless the user has named one
    return admit(with_length(request, frame_rate, opening=1), service)


def plan_request(request: FileRequest, service: Service) -> tuple[Plan, ActionSpace | None]:
    """Plan the request and, if it has actions, settle their units. Whatever is wrong is refused here."""
    if request.is_replay:
        return admit(request, service), request.space
    if request.action_mode == "forward_dynamics":
        return plan_forward_dynamics(request, service)
    if request.action_mode == "inverse_dynamics":
        plan = plan_inverse_dynamics(request, service)
    elif request.action_mode:
        plan = plan_policy(request, service)
    elif request.hints:
        plan = plan_transfer(request, service)
    elif request.keeps_ending:
        plan = plan_continuation(request, service)
    elif request.seconds is not None:
        frame_rate = request.fields.get("frame_rate") or service.checkpoint.profile.video.frame_rate
        frames = seconds_to_frames(check_positive("--seconds", request.seconds), frame_rate)
        if frames == 0:
            raise RequestError(f"--seconds {request.seconds:g} is less than one frame, at {frame_rate:g} a second")
        plan = admit(with_fields(request, num_frames=frames).with_extras(chunked=True), service)
    else:
        plan = admit(request, service)
    if plan.actions is None:
        return plan, None
    space = space_for(request, plan.actions.domain_name, plan.actions.width)
    return replace(plan, warnings=(*space.warnings, *plan.warnings)), space


def with_users_units(generation: "Generation", request: FileRequest, space: ActionSpace) -> "Generation":
    """Put the actions in the user's units, so that the file holds those, and say so in the receipt."""
    import torch

    action = generation.outputs.action
    assert action is not None
    rows = request.in_users_units(action.numpy(), space)
    generation.receipt.units = space.record()
    outputs = generation.outputs._replace(action=torch.tensor(rows), action_labels=space.record())
    return generation._replace(outputs=outputs)


def generate_here(
    bar: Progress, request: FileRequest, service: Service, output: Path, *, embed_receipt: bool
) -> FinishedFile:
    """Load the model in this process and make the file. A bad request is refused before torch is imported."""
    plan, space = plan_request(request, service)
    warn(plan.warnings)  # a crop or the wrong units may be worth a Ctrl-C, so these do not wait for the receipt

    task = bar.add_task("Choosing kernels, and loading" if service.fast else "Loading", total=None)
    from visualgen.engine.start import start_engine

    def show(step: "Step") -> None:
        title = f"Chunk {step.chunk} of {step.chunks}" if step.chunks > 1 else "Denoising"
        bar.update(task, description=title, completed=step.number, total=step.total)

    engine = start_engine(service, warm_up=False)  # it would cost more than the one request that it serves
    bar.update(task, description="Denoising", total=plan.num_inference_steps * plan.chunk_count)
    with closing(engine), kept_chunks(output, plan, service, is_seeded="seed" in request.fields) as (plan, folder):
        generation = engine.generate(plan, show, folder=folder)
        if space:
            generation = with_users_units(generation, request, space)
        if folder:
            encoded = folder / f"clip.{request.format}"
            receipt = engine.encode_to_file(generation, request.format, embed_receipt, encoded)
            with encoded.open("rb") as file:
                write_atomically(output, file)  # before the chunks go
        else:
            data, receipt = engine.encode(generation, request.format, embed_receipt)
            write_atomically(output, data)
    action = generation.outputs.action
    return FinishedFile(receipt, None if action is None else action.numpy(), plan.warnings)
