"""The one request of `generate`, and how flags and a request file make it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

from visualgen.cli.common import prompt_from, request_from, warn
from visualgen.client.file_request import FileRequest, UnitFlags
from visualgen.errors import quote, suggest
from visualgen.media.formats import CLIPS, STILLS
from visualgen.media.hints import PRESETS
from visualgen.request.action_rows import read_action_table, read_actions
from visualgen.request.modes import COMPUTED_HINTS, HINT_KINDS
from visualgen.request.prompt_files import PromptFile, unused_warning
from visualgen.request.receipt import ReceiptJson


@dataclass(frozen=True)
class ModeFlags:
    """The flags that give inputs, or choose a mode."""

    image: Path | None = None
    video: Path | None = None
    seconds: float | None = None
    sound: bool = False
    controls: tuple[str, ...] = ()
    control_guidance: float | None = None
    action_mode: str | None = None
    actions: Path | None = None
    domain: str | None = None
    state: str | None = None
    units: UnitFlags = field(default_factory=UnitFlags)

    @property
    def files(self) -> dict[str, Path]:
        """The files that the flags name, by role."""
        named = {"image": self.image, "video": self.video, "actions": self.actions}
        for kind, value in read_controls(self.controls).items():
            named[kind] = value if isinstance(value, Path) else None
        return {role: path for role, path in named.items() if path}

    @property
    def has_settings(self) -> bool:
        """Whether any flag does more than name an image or a clip."""
        computes_a_hint = any(kind not in self.files for kind in read_controls(self.controls))
        return computes_a_hint or self != ModeFlags(image=self.image, video=self.video, controls=self.controls)


class FinishedFile(NamedTuple):
    """What is left to write and to say once the output itself is on the disk."""

    receipt: ReceiptJson
    actions: np.ndarray | None = None  # in the units that the receipt names
    warned: tuple[str, ...] = ()  # the receipt's warnings that were shown before the work began


def read_controls(controls: tuple[str, ...]) -> dict[str, Path | dict[str, str]]:
    """Read each --control as the path of a supplied hint, or as the keys of one that is computed."""
    hints: dict[str, Path | dict[str, str]] = {}
    for control in controls:
        kind, _, value = control.partition("=")
        if kind not in HINT_KINDS:
            choices = f"{', '.join(HINT_KINDS)}{suggest(kind, HINT_KINDS)}"
            raise typer.BadParameter(f"--control: {quote(kind)} is no hint: choose from {choices}")
        if kind in hints:
            raise typer.BadParameter(f"--control names {kind} twice")
        is_preset = kind in COMPUTED_HINTS and value in PRESETS
        if kind in COMPUTED_HINTS and value.isidentifier() and not (is_preset or Path(value).exists()):
            raise typer.BadParameter(f"--control: {quote(value)} is neither a file nor one of {', '.join(PRESETS)}")
        if value and not is_preset:
            hints[kind] = Path(value).expanduser()
        elif kind in COMPUTED_HINTS:
            hints[kind] = {COMPUTED_HINTS[kind]: value} if value else {}
        else:
            raise typer.BadParameter(f"only edge and blur are computed from --video: pass --control {kind}=FILE")
    return hints


def extras_from(modes: ModeFlags, prompt_file: PromptFile) -> dict[str, Any]:
    """Turn the flags into `extra_params`, but for the files and the rows of actions."""
    in_file = prompt_file.settings.get("extra_params", {})
    extras: dict[str, Any] = {"control_guidance": modes.control_guidance, "action_mode": modes.action_mode}
    for kind, value in read_controls(modes.controls).items():
        extras[kind] = {} if isinstance(value, Path) else value
    if modes.sound:
        extras["enable_audio"] = True
    if modes.domain and modes.domain.isdecimal():
        extras["domain_id"] = int(modes.domain)
    else:
        extras["domain_name"] = modes.domain
    if not modes.action_mode and (modes.actions or modes.state):
        extras["action_mode"] = in_file.get("action_mode") or ("forward_dynamics" if modes.actions else "policy")
    return {key: value for key, value in extras.items() if value is not None}


def choose_output_type(prompt: str, prompt_file: PromptFile, format: str) -> str:
    """Choose between an image and a clip by the output's suffix. Tensors can hold either."""
    if format in STILLS:
        output_type = "image"
    elif format in CLIPS:
        output_type = "video"
    else:
        output_type = prompt_file.output_type or "video"
    if prompt_file.output_type not in (None, output_type):
        warn([f"{prompt} asks for {prompt_file.output_type} output, but the suffix .{format} decides"])
    return output_type


def drop_fields(fields: dict[str, Any], prompt: str, *names: str) -> None:
    """Take out those of a request file's settings that cannot apply, with a warning."""
    unused = [name for name in names if name in fields]
    warn(unused_warning(prompt, unused))
    for name in unused:
        del fields[name]


def request_from_flags(prompt: str, flags: dict[str, Any], modes: ModeFlags, format: str) -> FileRequest:
    """Merge the flags with the prompt's file, if it names one. Flags win, and the suffix picks still or clip."""
    if format in STILLS and (modes.image or flags["num_frames"] or flags["frame_rate"]):
        raise typer.BadParameter("--image, --num_frames and --fps make a clip, so the output must end in .mp4")
    if format in STILLS and modes != ModeFlags():
        raise typer.BadParameter("those flags make a clip, so the output must end in .mp4")
    if modes.seconds is not None and flags["num_frames"]:
        raise typer.BadParameter("give --seconds or --num_frames, not both")
    prompt_file = request_from(prompt)
    output_type = choose_output_type(prompt, prompt_file, format)

    negative = flags["negative_prompt"]
    if negative:
        negative = prompt_from(negative, "negative_prompt")
    extras = extras_from(modes, prompt_file) | {"output_type": output_type}
    fields = prompt_file.under(flags | {"negative_prompt": negative, "extra_params": extras})
    if modes.seconds is not None:
        fields.pop("num_frames", None)
    if output_type == "image":
        if modes.files or prompt_file.files.roles:
            raise typer.BadParameter(f"{prompt} is given an input, which starts a clip: the output must end in .mp4")
        drop_fields(fields, prompt, "num_frames", "frame_rate")

    computed = [kind for kind in read_controls(modes.controls) if kind not in modes.files]
    files = prompt_file.files.without(computed).under(modes.files)
    request = FileRequest(prompt_file.prompt, fields, format, files, modes.seconds, units=modes.units)
    refuse_conflicts(request, modes)
    if request.action_mode:
        if request.action_mode != "policy":
            if flags["num_frames"] or modes.seconds is not None:
                raise typer.BadParameter(f"the length of {request.action_mode} is its input's: drop that flag")
            drop_fields(fields, prompt, "num_frames")
        return with_rows(request, modes)
    # A request file that names its own video means what it means upstream, where a clip is made again from its start.
    goes_on = modes.seconds is not None or "video" not in prompt_file.files.roles
    if "video" in files and not request.hints and goes_on:
        return request.with_extras(condition_video_keep=request.extras.get("condition_video_keep") or "last")
    return request


def refuse_conflicts(request: FileRequest, modes: ModeFlags) -> None:
    """Refuse flags that ask for two modes, or that the mode would ignore."""
    files = request.files
    mode = request.action_mode
    if "image" in files and "video" in files:
        raise typer.BadParameter("give --image or --video, not both")
    if request.hints and (mode or "image" in files):
        raise typer.BadParameter("--control follows videos, and cannot be combined with an image or with actions")
    is_continuation = "video" in files and not (mode or request.hints)
    if is_continuation and modes.seconds is not None and request.extras.get("condition_video_keep") == "first":
        raise typer.BadParameter("--seconds goes on from the video's end, but condition_video_keep is first")
    if not mode and (modes.domain or modes.units != UnitFlags()):
        raise typer.BadParameter("--domain and the flags on units need --actions, --state or an --action_mode")
    if modes.actions and mode != "forward_dynamics":
        raise typer.BadParameter(f"{mode} finds the actions itself: drop --actions")
    if modes.units.poses and mode != "forward_dynamics":
        raise typer.BadParameter("--poses describes --actions")
    if modes.state and mode != "policy":
        raise typer.BadParameter(f"--state is for a policy (got {mode})")
    if mode == "inverse_dynamics" and "video" not in files:
        raise typer.BadParameter("inverse_dynamics needs --video, the clip whose actions it finds")
    if mode and not files.keys() & {"image", "video"}:
        raise typer.BadParameter(f"{mode} needs --image, its first frame")


def with_rows(request: FileRequest, modes: ModeFlags) -> FileRequest:
    """Read the actions to play, or a policy's state, from the flags or else from the request file."""
    files = dict(request.files)
    extras = dict(request.extras)
    rows = None
    table = None
    if request.action_mode == "forward_dynamics":
        in_file = extras.pop("action", None)
        source = files.pop("actions", in_file)
        if source is None:
            raise typer.BadParameter("forward_dynamics needs --actions, the file of those to play")
        if request.units.units is None:
            raise typer.BadParameter(
                "say what the actions are with --units: physical, or model if they are already scaled. "
                "The wrong units would make a plausible clip, and no error"
            )
        table = read_action_table(source)
        rows = table.rows
    elif modes.state:
        is_numbers = re.fullmatch(r"[-+0-9.e\s]+(,[-+0-9.e\s]+)+", modes.state)
        rows = read_actions(read_numbers(modes.state) if is_numbers else modes.state, "--state")
        extras.pop("action", None)
    elif request.action_mode == "policy" and extras.get("action") is not None:
        rows = read_actions(extras.pop("action"), "action")
    files.pop("actions", None)  # a request file's, when a flag has chosen another mode
    return replace(request, fields=request.fields | {"extra_params": extras}, files=files, rows=rows, table=table)


def read_numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError as error:
        raise typer.BadParameter(f"--state: {error}") from None
