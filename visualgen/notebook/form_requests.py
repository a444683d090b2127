"""What the playground can ask for, and the client's call that does each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from visualgen.client.transport import ServerFacts
from visualgen.media.clips import InputClip
from visualgen.request.modes import COMPUTED_HINTS


class RequestKind(NamedTuple):
    method: str  # of the client
    mode: str | None  # that the server's model must have
    takes: Literal["picture", "clip"] | None
    about: str

    @property
    def needs_input(self) -> bool:
        return self.mode is not None

    @property
    def is_job(self) -> bool:
        """Only a job shows its progress, and can be cancelled."""
        return self.method in ("video", "extend", "transfer")


KINDS = {
    "Clip": RequestKind("video", None, "picture", "A clip from the prompt, and from a first frame if you give one."),
    "Image": RequestKind("image", None, None, "A still from the prompt."),
    "Longer clip": RequestKind("extend", "continuation", "clip", "Goes on from the end of a clip."),
    "New look": RequestKind(
        "transfer",
        "transfer",
        "clip",
        "Keeps a clip's layout and motion. For edge and blur, give the clip. For another hint, give that hint's clip.",
    ),
    "Play actions": RequestKind("simulate", "forward-dynamics", "picture", "Shows what actions lead to."),
    "Find actions": RequestKind("infer_actions", "inverse-dynamics", "clip", "Finds the actions in a clip."),
    "Policy": RequestKind("act", "policy", "picture", "Chooses actions that carry out the prompt."),
}


def offered_kinds(facts: ServerFacts) -> list[str]:
    """List the kinds that a server has, or all if it does not say."""
    if facts.policy:
        return ["Policy"]
    return [name for name, kind in KINDS.items() if facts.modes is None or kind.mode in (None, *facts.modes)]


@dataclass(frozen=True)
class FormRequest:
    """What the playground's fields ask for. A field that the method does not use keeps its default."""

    prompt: str
    seed: int
    method: str
    first_frame: Path | None = None
    source: Path | None = None
    source_facts: InputClip | None = None
    sound: bool = False
    seconds: float | None = None
    hint: str | None = None
    domain: str | None = None
    rows: list[list[float]] | None = None  # the actions to play, or a policy's state


class ClientCall(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def client_call(request: FormRequest) -> ClientCall:
    """Turn the request into a call of plain values, which the form both makes and shows."""
    image = str(request.first_frame) if request.first_frame else None
    source = str(request.source)
    in_domain = {"domain": request.domain, "units": "model"}
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    if request.method == "extend":
        arguments = (source, request.prompt)
        keywords = {"seconds": request.seconds}
    elif request.method == "transfer" and request.hint in COMPUTED_HINTS:
        arguments = (source, request.prompt)
        keywords = {"control": request.hint}
    elif request.method == "transfer":
        arguments = (None, request.prompt)
        keywords = {"control": {request.hint: source}}
    elif request.method == "simulate":
        arguments = (image, request.rows)
        keywords = in_domain | {"prompt": request.prompt}
    elif request.method == "infer_actions":
        arguments = (source,)
        keywords = in_domain | {"prompt": request.prompt}
    elif request.method == "act":
        arguments = (image, request.prompt)
        keywords = in_domain | {"state": request.rows}
    else:
        arguments = (request.prompt,)
        keywords = {"image": image}
    keywords |= {"sound": request.sound or None, "seed": request.seed}
    given = {name: value for name, value in keywords.items() if value is not None}
    return ClientCall(request.method, arguments, given)
