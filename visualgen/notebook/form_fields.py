"""The playground's fields that only some modes have: sound, length, hint, domain and actions."""

from collections.abc import Callable
from dataclasses import replace

import ipywidgets as widgets

from visualgen.client.actions import POLICY_DOMAIN
from visualgen.client.transport import ServerFacts
from visualgen.errors import RequestError
from visualgen.notebook.form_requests import FormRequest
from visualgen.request.action_rows import MAX_ACTIONS, check_rows
from visualgen.request.action_text import parse_table
from visualgen.request.domains import DOMAINS, UNNAMED_UPSTREAM
from visualgen.request.modes import HINT_KINDS

WRAPPING = {"flex_flow": "row wrap"}
NARROW_LABEL = {"description_width": "50px"}
LONGEST_SECONDS = 600
AHEAD = {"pusht": "1, 0", "av": "0, 0, 0.5, 1, 0, 0, 0, 1, 0", "camera_pose": "0, 0, 0.02, 1, 0, 0, 0, 1, 0"}


def example_actions(name: str) -> str:
    """Write one chunk of actions to start from: going ahead where that is plain, and zeros elsewhere."""
    domain = DOMAINS[name]
    assert domain.width
    row = AHEAD.get(name) or ", ".join(["0"] * domain.width)
    return "\n".join([row] * domain.chunk_size)


def read_rows(text: str, name: str) -> list[list[float]]:
    try:
        return check_rows(parse_table(text, MAX_ACTIONS).values).tolist()
    except ValueError as error:
        raise RequestError(f"{name}: {error}") from None


class ModeFields:
    """`box` holds the fields. `on_change` is called when one changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._facts = ServerFacts(modes=[])
        narrow = {"style": {"description_width": "60px"}, "layout": {"width": "220px"}}
        domains = [name for name, domain in DOMAINS.items() if domain.width and name not in UNNAMED_UPSTREAM]
        self.sound = widgets.Checkbox(description="With sound", indent=False, layout={"width": "148px"})
        self.seconds = widgets.BoundedFloatText(3, min=0.1, max=LONGEST_SECONDS, description="Seconds", **narrow)
        self.hint = widgets.Dropdown(options=HINT_KINDS, description="Hint", **narrow)
        self.domain = widgets.Dropdown(options=domains, description="Domain", **narrow)
        self.caption = widgets.Label("A row for each step, in the model's units:")
        self.actions = widgets.Textarea(example_actions(domains[0]), rows=5, layout={"width": "98%"})
        self.state = widgets.Text(
            description="State",
            placeholder="For Policy-DROID: 7 joint positions and the gripper",
            style=narrow["style"],
            layout={"width": "98%"},
        )
        self._fields = (self.sound, self.seconds, self.hint, self.domain, self.actions, self.state)
        row = widgets.HBox([self.seconds, self.hint, self.domain, self.sound], layout=WRAPPING)
        self.box = widgets.VBox([row, self.caption, self.actions, self.state])
        self.domain.observe(self._change_example, "value")
        for field in self._fields:
            field.observe(lambda _: on_change(), "value")

    def offer(self, facts: ServerFacts) -> None:
        """Keep to what the server has."""
        self._facts = facts
        if facts.domains:
            self.domain.options = facts.domains

    def show_for(self, method: str) -> None:
        used = self._fields_of(method)
        for field in self._fields:
            field.layout.display = None if field in used else "none"
        self.caption.layout.display = self.actions.layout.display

    def fill_in(self, request: FormRequest) -> FormRequest:
        """Add the fields that the request's method uses. Raises RequestError if the actions cannot be read."""
        used = self._fields_of(request.method)
        rows = None
        if self.actions in used:
            rows = read_rows(self.actions.value, "the actions")
        elif self.state in used and self.state.value.strip():
            rows = read_rows(self.state.value, "the state")
        return replace(
            request,
            sound=self.sound in used and self.sound.value,
            seconds=self.seconds.value if self.seconds in used else None,
            hint=self.hint.value if self.hint in used else None,
            domain=self.domain.value if self.domain in used else None,
            rows=rows,
        )

    def _fields_of(self, method: str) -> list[widgets.Widget]:
        has_sound = self._facts.modes is None or "sound" in self._facts.modes
        sound = [self.sound] if has_sound else []
        may_be_policy_droid = self._facts.modes is None and self.domain.value == POLICY_DOMAIN
        return {
            "image": [],
            "video": sound,
            "extend": [self.seconds, *sound],
            "transfer": [self.hint],
            "simulate": [self.domain, self.actions],
            "infer_actions": [self.domain],
            "act": [self.domain, self.state] if self._facts.policy or may_be_policy_droid else [self.domain],
        }[method]

    def _change_example(self, change: dict[str, str]) -> None:
        """Show the new domain's example, unless the reader has typed actions of their own."""
        if change["old"] and change["new"] and self.actions.value == example_actions(change["old"]):
            self.actions.value = example_actions(change["new"])
