"""Buttons that send actions to a world model, and a screen that shows what follows."""

from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np

from visualgen.client.http import Client
from visualgen.client.results import Clip
from visualgen.errors import VisualGenError
from visualgen.notebook.widgets import as_text

WAITING = "Press a button. Each press goes on from the last frame of the one before."


class ActionPad:
    """Has a button for each of `moves`, which maps a label to rows of actions. `options` are `Client.simulate`'s.

    `clips` holds what each press has made, and `pressed` the labels.
    """

    def __init__(self, client: Client, image: Any, moves: Mapping[str, Any], **options: Any) -> None:
        self.clips: list[Clip] = []
        self.pressed: list[str] = []
        self._client = client
        self._image = image
        self._moves = moves
        self._options = options
        self.screen = widgets.HTML()
        self.status = widgets.HTML(as_text(WAITING))
        self.buttons = {label: widgets.Button(description=label, button_style="primary") for label in moves}
        for button in self.buttons.values():
            button.on_click(lambda button: self.press(button.description))
        self.restart = widgets.Button(description="Start again", icon="undo")
        self.restart.on_click(self._start_again)
        row = widgets.HBox([*self.buttons.values(), self.restart], layout={"flex_flow": "row wrap"})
        self._box = widgets.VBox([row, self.status, self.screen], layout={"max_width": "640px"})

    @property
    def frames(self) -> np.ndarray:
        """The whole drive, as uint8 (T, H, W, 3). Each clip opens with the last frame of the one before."""
        if not self.clips:
            raise ValueError("there are no frames yet: press a button first")
        return np.concatenate([self.clips[0].frames[:1], *(clip.frames[1:] for clip in self.clips)])

    def press(self, label: str) -> None:
        """Play one move from where the last one ended. An error is shown, and leaves the drive as it was."""
        image = self.clips[-1].frames[-1] if self.clips else self._image
        self.status.value = as_text(f"Playing: {label}")
        try:
            clip = self._client.simulate(image, self._moves[label], **self._options)
        except VisualGenError as error:
            self.status.value = as_text(f"Error: {error}")
            return
        self.clips.append(clip)
        self.pressed.append(label)
        # Without its loop, the clip stays on the frame that the next press goes on from.
        self.screen.value = clip._player(loop=False) + clip._shown_warnings()
        self.status.value = as_text(f"Played: {', '.join(self.pressed)}")

    def _start_again(self, button: object) -> None:
        self.clips = []
        self.pressed = []
        self.screen.value = ""
        self.status.value = as_text(WAITING)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._box._repr_mimebundle_(**options) | {"text/plain": "The buttons need a running kernel."}
