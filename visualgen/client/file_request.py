"""A request in any mode whose inputs are files, as `generate` and a batch make them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from visualgen.request.action_rows import ActionTable
from visualgen.request.modes import HINT_KINDS
from visualgen.request.units import ActionSpace


class UnitFlags(NamedTuple):
    """What the user's actions mean, under the keywords of `action_space` and of the client's calls."""

    units: str | None = None
    stats: Path | None = None
    scaling: str | None = None
    poses: str | None = None


@dataclass(frozen=True)
class FileRequest:
    """The one file to make, whether flags, a receipt or a batch's row describe it."""

    prompt: str
    fields: dict[str, Any]  # of VisualGenParams, always with extra_params.output_type, and without references
    format: str
    files: dict[str, Path] = field(default_factory=dict)  # the image, the video and the supplied hints, by role
    seconds: float | None = None
    rows: np.ndarray | None = None  # the actions to play, in the user's units, or a policy's state
    table: ActionTable | None = None  # the actions to play, with what their file says about them
    units: UnitFlags = field(default_factory=UnitFlags)
    # A replay is sent as it stands, with just the clips that its original was given.
    is_replay: bool = False
    clips: dict[str, bytes] = field(default_factory=dict)
    space: ActionSpace | None = None

    @property
    def extras(self) -> dict[str, Any]:
        return self.fields["extra_params"]

    @property
    def hints(self) -> dict[str, Any]:
        return {kind: self.extras[kind] for kind in HINT_KINDS if self.extras.get(kind) not in (None, False)}

    @property
    def action_mode(self) -> str | None:
        return self.extras.get("action_mode")

    @property
    def keeps_ending(self) -> bool:
        return "video" in self.files and self.extras.get("condition_video_keep") == "last"

    @property
    def has_length(self) -> bool:
        return self.seconds is not None or "num_frames" in self.fields

    def in_users_units(self, actions: np.ndarray, space: ActionSpace) -> np.ndarray:
        """Convert the model's actions. Those that were given come back as they were, and are not made orthonormal."""
        if self.action_mode != "forward_dynamics":
            return space.from_model(actions)
        if self.rows is not None:
            actions = space.as_steps(self.rows)[: len(actions)]
        elif space.units == "physical" and space.scaling:
            actions = space.scaling.to_physical(actions)
        return actions.astype(np.float32)

    def with_extras(self, **extras: Any) -> "FileRequest":
        return replace(self, fields=self.fields | {"extra_params": self.extras | extras})
