"""A text box that marks the guardrail's findings as you type, with word lists of your choice."""

import html
import re
from pathlib import Path

import ipywidgets

from visualgen.errors import ConfigError
from visualgen.guardrail import Guardrail
from visualgen.guardrail.entries import NumberedLine, find_objections
from visualgen.guardrail.findings import Field, Finding, describe, notes_of, split_fields
from visualgen.guardrail.lists import Line, WordLists, gather, load_lists
from visualgen.guardrail.matcher import Matcher
from visualgen.guardrail.nvidia import NvidiaMatcher

GIVEN = "This notebook's list"
DEFAULT = "The default list"
TYPED = "My own words"
FOLDER = "A folder of mine"
NOT_A_VERDICT = "These are NVIDIA's rules on the list chosen above. Only NVIDIA's own list gives its verdict."
NO_CUSTOM = "With nothing in custom/, NVIDIA's matcher also uses a built-in list, which is not applied here."
WIDE = {"width": "95%"}


def mark_findings(text: str, name: str, findings: list[Finding]) -> str:
    """Write the text as HTML with each finding marked, and the reasons below it."""
    fields = {field.name: field for field in split_fields(text, name)}
    if not fields:  # JSON with no string in it, which NVIDIA's matcher reads as plain text
        fields = {name: Field(name, text, 0, text)}
    pieces = []
    done = 0
    for finding in findings:
        places = fields[finding.field].places
        start_in_field, end_in_field = finding.span
        start = max(places[start_in_field], done)  # findings may overlap
        end = max(places[end_in_field], done)
        pieces.append(html.escape(text[done:start]))
        pieces.append(f"<mark>{html.escape(text[start:end])}</mark>")
        done = end
    pieces.append(html.escape(text[done:]))
    lines = [describe(finding) for finding in findings] + notes_of(findings)
    if not lines:
        lines = ["No findings"]
    reasons = "".join(f"<li>{html.escape(line)}</li>" for line in lines)
    return f'<div style="white-space: pre-wrap">{"".join(pieces)}</div><ul>{reasons}</ul>'


def typed_lists(words: str, *, exact: bool) -> WordLists:
    """Make word lists from entries that are separated by commas or line breaks."""
    lines = [Line(entry.strip(), "my words") for entry in re.split(r"[,\n]", words) if entry.strip()]
    if not lines:
        raise ConfigError("type a word or phrase to block")
    for objection in find_objections([NumberedLine(number, line.entry) for number, line in enumerate(lines, 1)]):
        if objection.refuses:
            raise ConfigError(objection.message)
    # The folder is where NVIDIA's matcher looks for WordNet, and this one has none.
    folder = Path(__file__).parent
    if exact:
        return gather(folder, custom=[], exact=lines, allowed=[])
    return gather(folder, custom=lines, exact=[], allowed=[])


class PromptChecker(ipywidgets.VBox):
    """The form. It builds a matcher when the choice of list changes, and runs that on each keystroke."""

    def __init__(self, text: str, guardrail: Guardrail | None) -> None:
        self._given = guardrail._lists if guardrail else load_lists(None)
        choices = [DEFAULT, TYPED, FOLDER]
        if self._given.name != "default":
            choices.insert(0, GIVEN)
        self.text = ipywidgets.Textarea(text, rows=3, description="Text", layout=WIDE)
        roles = {"A prompt": "prompt", "A negative prompt": "negative_prompt"}
        self.role = ipywidgets.Dropdown(options=list(roles.items()), description="Used as")
        self.source = ipywidgets.Dropdown(options=choices, description="Word list")
        self.words = ipywidgets.Textarea(description="Words", placeholder="bleeding, lifeless, mars", layout=WIDE)
        self.exact = ipywidgets.Checkbox(False, description="Put them in exact_match/", layout=WIDE)
        self.folder = ipywidgets.Text(
            description="Folder", placeholder="It holds custom/ or exact_match/", continuous_update=False, layout=WIDE
        )
        self.read = ipywidgets.Button(description="Read the folder")
        self.nvidia = ipywidgets.Checkbox(False, description="Match as NVIDIA does", layout=WIDE)
        self.result = ipywidgets.HTML(layout={"overflow": "auto"})
        list_controls = [self.source, self.words, self.exact, self.folder]
        super().__init__([self.text, self.role, *list_controls, self.read, self.nvidia, self.result])

        for control in (*list_controls, self.nvidia):
            control.observe(self._choose_matcher, "value")
        self.read.on_click(self._choose_matcher)
        for control in (self.text, self.role):
            control.observe(self._check, "value")
        self._choose_matcher()

    def _load_lists(self) -> WordLists:
        if self.source.value == GIVEN:
            return self._given
        if self.source.value == TYPED:
            return typed_lists(self.words.value, exact=self.exact.value)
        if self.source.value == DEFAULT:
            return load_lists(None)
        folder = self.folder.value.strip()
        if not folder:
            raise ConfigError("type the path of a folder that holds custom/ or exact_match/")
        return load_lists(folder)

    def _choose_matcher(self, change: object = None) -> None:
        """Show the controls that the chosen list needs, build its matcher, and check the text again."""
        for control in (self.words, self.exact):
            control.layout.display = None if self.source.value == TYPED else "none"
        for control in (self.folder, self.read):
            control.layout.display = None if self.source.value == FOLDER else "none"
        self._problem = ""
        try:
            lists = self._load_lists()
            self._remarks = [f"Entries in this list: {lists.size}."]
            if self.nvidia.value:
                matcher = NvidiaMatcher(lists)
                self._find = matcher.find
                self._remarks.append(NOT_A_VERDICT)
                if not matcher.complete:
                    self._remarks.append(NO_CUSTOM)
            else:
                self._find = Matcher(lists).findings
        except (ConfigError, OSError, RuntimeError) as error:  # the last, from a ~user who does not exist
            self._problem = str(error)
        self._check()

    def _check(self, change: object = None) -> None:
        """Show the findings. A list that cannot be used must not look like a text that passed."""
        problem = self._problem
        if not problem:
            try:
                findings = self._find(self.text.value, self.role.value)
            except ConfigError as error:  # WordNet is read only when it is first needed
                problem = str(error)
        if problem:
            self.result.value = f"<b>Not checked:</b> {html.escape(problem)}"
            return
        remarks = html.escape(" ".join(self._remarks))
        self.result.value = f"{mark_findings(self.text.value, self.role.value, findings)}<small>{remarks}</small>"


def prompt_checker(text: str, guardrail: Guardrail | None = None) -> PromptChecker:
    """Make a form that checks `text` as it is edited. It starts with the lists of `guardrail`, or the default ones."""
    return PromptChecker(text, guardrail)
