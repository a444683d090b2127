"""`Client.simulate`, `infer_actions` and `act`: one request on our server, and one for each chunk on trtllm-serve."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from visualgen.client.bodies import (
    Body,
    check_count,
    extras_of,
    refuse_fields,
    take_frame_rate,
    take_length,
    with_extras,
)
from visualgen.client.jobs import make_clip
from visualgen.client.results import Clip, LongRollout
from visualgen.client.rollouts import ActionCall, infer_in_chunks, play_in_chunks, roll_out, run_whole
from visualgen.client.sources import ClipLike, open_source
from visualgen.client.transport import Transport
from visualgen.client.uploads import pack
from visualgen.errors import GenerationError, RequestError, quote
from visualgen.media.clips import MAX_CLIP_FRAMES
from visualgen.media.formats import encode
from visualgen.request.action_rows import read_action_table, read_actions
from visualgen.request.action_stats import StatsLike
from visualgen.request.domains import DOMAINS, POLICY_WIDTH, UNNAMED_UPSTREAM, Domain, name_of
from visualgen.request.like_clip import shorten_chunks
from visualgen.request.limits import MAX_JSON_VALUES
from visualgen.request.modes import FRAMES_PER_LATENT
from visualgen.request.setups.actions import uneven_rate_warning
from visualgen.request.setups.common import rates_differ
from visualgen.request.units import ActionSpace, action_space, find_domain

POLICY_DOMAIN = "droid_lerobot"
SPARE_VALUES = 2000  # of a JSON body, for its prompts and other fields


@dataclass(frozen=True)
class UnitChoice:
    """A call's domain, and the arguments that say what its actions mean."""

    domain: str | int | None
    units: str | None
    stats: StatsLike | None
    scaling: str | None
    poses: str | None = None


def simulate(transport: Transport, body: Body, actions: Any, choice: UnitChoice) -> Clip:
    """Play all the actions, in as many chunks as they need."""
    refuse_fields(body, "simulate", "num_frames", "seconds")
    if choice.units is None:
        raise RequestError(
            'simulate must be told the actions\' units: "physical", or "model" if they are already scaled'
        )
    table = read_action_table(actions)
    rows = table.rows
    call = prepare(transport, body, "forward_dynamics", choice, usual_width=rows.shape[1])
    given = call.space.table_to_model(table, call.frame_rate)
    warn(given.warnings)
    notes = call.notes().warning(*given.warnings)
    call = call.adding(action=given.rows.tolist())
    if transport.facts.is_ours:
        check_action_count(given.rows)
        clip = run_whole(call, notes)
    else:
        clip = play_in_chunks(call, given.rows, notes)
    return with_actions(clip, call.space.as_steps(rows))


def check_action_count(rows: np.ndarray) -> None:
    """Refuse more actions than our server reads in one request, where each row and each number counts as a value."""
    count, width = rows.shape
    most = (MAX_JSON_VALUES - SPARE_VALUES) // (width + 1)
    if count > most:
        raise RequestError(
            f"that is {count:,} actions, and one request holds {most:,} of {width} values: simulate them in parts, "
            "each from the last frame of the one before",
            status=413,
        )


def infer_actions(transport: Transport, body: Body, clip: ClipLike, choice: UnitChoice) -> Clip:
    """Read the whole clip at the domain's rate."""
    refuse_fields(body, "infer_actions", "num_frames", "seconds", "image", "image_reference")
    call = prepare(transport, body, "inverse_dynamics", choice)
    warn(call.space.warnings)
    source = open_source(clip)
    stride = max(round((source.frame_rate or 0) / call.frame_rate), 1)
    steps = (source.num_frames - 1) // stride
    notes = call.notes(source)
    if source.frame_rate and rates_differ(source.frame_rate / stride, call.frame_rate):
        warn([uneven_rate_warning(source.frame_rate, stride, call.frame_rate)])
    elif not (source.frame_rate or transport.facts.frame_rate or body.keys() & {"fps", "frame_rate"}):
        notes = notes.warning(
            f"the clip has no frame rate, so it was taken to have the domain's {call.frame_rate:g}: "
            "of a faster one, pass only every few frames"
        )
    if FRAMES_PER_LATENT <= steps < call.chunk_size and "action_chunk_size" not in call.body["extra_params"]:
        shorter, warning = shorten_chunks(steps, call.chunk_size, FRAMES_PER_LATENT)
        notes = notes.warning(warning)
        call = replace(call.adding(action_chunk_size=shorter), chunk_size=shorter)
    if steps < call.chunk_size:
        needed = extras_of(call.body).get("action_chunk_size", FRAMES_PER_LATENT) * stride + 1
        raise RequestError(f"clip: it is too short, with {source.num_frames} frames where {needed} are needed")

    if transport.facts.is_ours:
        uploads = pack(transport, {"video": source}, call.frame_rate)
        result = run_whole(call, notes.sending(uploads), video_reference=uploads.files["video"])
    else:
        result = infer_in_chunks(call, source, stride, notes)
    return with_predicted_actions(result, call.space)


def act(transport: Transport, body: Body, state: Any, choice: UnitChoice) -> Clip:
    """Run the policy for one chunk, or for the length that the body asks."""
    has_policy = transport.facts.policy is not None
    if choice.domain is None and (has_policy or state is not None):
        choice = replace(choice, domain=POLICY_DOMAIN)
    call = prepare(transport, body, "policy", choice, is_policy_droid=has_policy or state is not None)
    warn(call.space.warnings)
    notes = call.notes()
    if state is not None:
        refuse_fields(call.body, "act with a state", "num_frames", "seconds")
        row = read_state(transport, state, call.space)
        notes = notes.warning(*state_warnings(row))
        warn(state_warnings(row))
        call = call.adding(use_state=True, action=[row.tolist()])
    elif has_policy and extras_of(body).get("use_state") is not False:
        raise RequestError(
            "this policy must be told the robot's state: pass its 7 joint positions and gripper as state"
        )

    num_frames = take_length(call.body, call.frame_rate, opening=1)
    if num_frames is None:
        clip = make_clip(transport, call.body, notes)
    elif num_frames > MAX_CLIP_FRAMES:
        raise RequestError(f"that is {num_frames:,} frames, and the limit is {MAX_CLIP_FRAMES:,}")
    elif transport.facts.is_ours:
        clip = run_whole(call, notes, num_frames=num_frames)
    else:
        clip = roll_out(call, num_frames, notes)
    return with_predicted_actions(clip, call.space)


def prepare(
    transport: Transport,
    body: Body,
    mode: str,
    choice: UnitChoice,
    *,
    usual_width: int | None = None,
    is_policy_droid: bool = False,
) -> ActionCall:
    """Name the mode and the domain as this server takes them. `usual_width` is for a domain that has none."""
    refuse_fields(body, "a call with actions", "sound", "video_reference", "input_reference")
    if body.keys() & {"on_progress", "wait"}:
        raise RequestError("a call with actions waits for its result, and takes neither on_progress nor wait")
    if transport.facts.policy and mode != "policy":
        raise RequestError("this server's model is a robot policy, and does only policy: call act")
    if body.get("format", "auto") not in ("auto", "safetensors"):
        raise RequestError(
            f"only safetensors holds actions (got the format {quote(body['format'])}): save the result as you like"
        )
    extras = extras_of(body)
    if "action" in extras:
        raise RequestError("extra_params.action is set by this call: leave it out")
    name, domain = look_up_domain(choice.domain)
    policy = transport.facts.policy
    if policy:
        domain = domain._replace(chunk_size=policy["chunk_size"], fps=policy["fps"])

    width = POLICY_WIDTH if is_policy_droid else domain.width or usual_width
    if "raw_action_dim" in extras:
        width = check_count("extra_params.raw_action_dim", extras["raw_action_dim"])
    space = action_space(
        name, units=choice.units, width=width, stats=choice.stats, scaling=choice.scaling, poses=choice.poses
    )
    chunk_size = check_count("extra_params.action_chunk_size", extras.get("action_chunk_size", domain.chunk_size))
    if chunk_size % FRAMES_PER_LATENT:
        raise RequestError(
            f"extra_params.action_chunk_size must be a multiple of 4 (got {chunk_size}), or actions lose their frames"
        )

    if name is None or (name in UNNAMED_UPSTREAM and not transport.facts.is_ours):
        body = with_extras(body, domain_id=domain.id, raw_action_dim=space.width)
    else:
        body = with_extras(body, domain_name=name, raw_action_dim=None if domain.width else space.width)
    frame_rate = take_frame_rate(dict(body)) or transport.facts.frame_rate or domain.fps
    body = with_extras(body, action_mode=mode) | {"format": "safetensors"}
    return ActionCall(transport, body, space, chunk_size, frame_rate)


def look_up_domain(domain: Any) -> tuple[str | None, Domain]:
    """Return a domain's name and defaults. Only one without a name goes by its id, as some names share an id."""
    if domain is None:
        raise RequestError(f"name the robot or vehicle as domain: one of {', '.join(DOMAINS)}")
    if isinstance(domain, str):
        return domain, DOMAINS[find_domain(domain)]
    number = check_count("domain", domain, least=0)
    if name_of(number):
        names = [name for name, known in DOMAINS.items() if known.id == number]
        raise RequestError(f"domain {number} has a name, which decides its units: pass {' or '.join(map(repr, names))}")
    return None, Domain(number, width=None)


def read_state(transport: Transport, state: Any, space: ActionSpace) -> np.ndarray:
    """Return a Policy-DROID checkpoint's state, as one row."""
    if space.domain_name != POLICY_DOMAIN or (transport.facts.is_ours and not transport.facts.policy):
        raise RequestError(f"state is only for a Policy-DROID checkpoint, whose domain is {POLICY_DOMAIN}")
    rows = read_actions(state, "state")
    if rows.shape != (1, POLICY_WIDTH):
        raise RequestError(
            f"state must be 7 joint positions and the gripper (got {rows.shape[0]} x {rows.shape[1]} values)"
        )
    return rows[0]


def state_warnings(state: np.ndarray) -> list[str]:
    *joints, gripper = state
    if np.abs(joints).max() > 2 * np.pi or not -0.05 <= gripper <= 1.05:
        return [
            "the state looks wrong: joint positions are in radians, and the gripper runs from 0, closed, to 1, open"
        ]
    return []


def warn(messages: Sequence[str]) -> None:
    """Warn before the work starts, from the caller's own line."""
    for message in messages:
        warnings.warn(message, stacklevel=4)


def with_predicted_actions(clip: Clip, space: ActionSpace) -> Clip:
    if clip.actions is None or not np.isfinite(clip.actions).all():
        raise GenerationError("the server's reply has no actions, or some that are not finite")
    return with_actions(clip, space.from_model(clip.actions))


def with_actions(clip: Clip, actions: np.ndarray) -> Clip:
    """Put actions in the caller's units into the clip's file, so that what is saved is what `actions` shows."""
    if isinstance(clip, LongRollout):
        return replace(clip, rows=actions.astype(np.float32))
    labels = clip.receipt.get("units")
    data = encode(clip.frames, "safetensors", clip._frame_rate(), action=actions, action_labels=labels)
    return Clip(data, "safetensors", clip.receipt)
