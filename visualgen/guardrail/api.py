"""`vg.Guardrail`."""

from typing import Any

from visualgen.files import PathLike, compact
from visualgen.guardrail.findings import Finding, Report
from visualgen.guardrail.lists import load_lists
from visualgen.guardrail.matcher import Matcher


class Guardrail:
    """Checks prompts against word lists: a modest default, or the folder `blocklist` in NVIDIA's layout."""

    def __init__(self, *, blocklist: PathLike | None = None) -> None:
        self._lists = load_lists(blocklist)
        self._matcher = Matcher(self._lists)

    def check(self, prompt: str | dict[str, Any], *, negative_prompt: str | dict[str, Any] | None = None) -> Report:
        """Prompts are plain text, JSON text or a dict. The report has `safe` and `findings`, and prints."""
        prompts = {"prompt": prompt, "negative_prompt": "" if negative_prompt is None else negative_prompt}
        if not all(isinstance(text, str | dict) for text in prompts.values()):
            raise TypeError("a prompt must be a string or a dict")
        return Report(tuple(finding for name, text in prompts.items() for finding in self._find(compact(text), name)))

    def _find(self, source: str, name: str) -> list[Finding]:
        return self._matcher.findings(source, name)
