"""A text box that marks the guardrail's findings as you type."""

import html
from typing import Any

import ipywidgets

from visualgen.guardrail import Guardrail
from visualgen.guardrail.fields import split_fields
from visualgen.guardrail.nvidia import NvidiaMatcher


def mark_findings(text: str, guardrail: Guardrail, *, nvidia: bool = False) -> str:
    """HTML: the text with each finding marked, and the reasons below it."""
    findings = NvidiaMatcher(guardrail._lists).find(text, "prompt") if nvidia else guardrail.check(text).findings
    fields = {field.name: field for field in split_fields(text, "prompt")}
    pieces, done = [], 0
    for finding in findings:
        start, end = (max(fields[finding.field].places[edge], done) for edge in finding.span)
        pieces += [html.escape(text[done:start]), f"<mark>{html.escape(text[start:end])}</mark>"]
        done = end
    reasons = "".join(f"<li>{html.escape(str(finding))}</li>" for finding in findings) or "<li>No findings</li>"
    return f'<div style="white-space: pre-wrap">{"".join(pieces)}{html.escape(text[done:])}</div><ul>{reasons}</ul>'


def prompt_checker(text: str, guardrail: Guardrail) -> Any:
    box = ipywidgets.Textarea(text, layout={"width": "95%", "height": "5em"})
    nvidia = ipywidgets.Checkbox(False, description="Match as NVIDIA does", indent=False)
    result = ipywidgets.HTML()

    def refresh(change: object = None) -> None:
        result.value = mark_findings(box.value, guardrail, nvidia=nvidia.value)

    box.observe(refresh, "value")
    nvidia.observe(refresh, "value")
    refresh()
    return ipywidgets.VBox([box, nvidia, result])
