"""The JSON file, which is written again after every check. Only one process writes it at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from visualgen.files import write_atomically

FORMAT = 1


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text(), parse_constant=str)  # JSON has no NaN, so it becomes text

    def write(self, document: dict[str, Any]) -> None:
        write_atomically(self.path, json.dumps(document, indent=2).encode())

    @contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        document = self.read()
        yield document
        self.write(document)

    def start(self, machine: dict[str, Any], parts: list[str]) -> None:
        """Write a file in which no part has run yet. The device decides how large the work is."""
        size = "full"
        about = f"On a GPU ({machine['name']}), at published sizes, with random weights."
        if machine["device"] == "cpu":
            size = "small"
            about = (
                "NO GPU: this ran small on the CPU, with Triton's interpreter and without Inductor. "
                "It shows that the tests run, and its figures say nothing of a GPU."
            )
        waiting = {name: {"outcome": "not run", "checks": {}} for name in parts}
        self.write(
            {"format": FORMAT, "about": about, "size": size, "passed": False, "machine": machine, "parts": waiting}
        )

    def start_part(self, name: str) -> None:
        with self.editing() as document:
            document["parts"][name]["outcome"] = "unfinished"

    def save_check(self, part: str, name: str, outcome: str, figures: dict[str, Any]) -> None:
        with self.editing() as document:
            document["parts"][part]["checks"][name] = {"outcome": outcome, **figures}

    def end_part(self, name: str, exit_code: int | None, seconds: float) -> None:
        """Record a part's outcome. `exit_code` is None if it ran out of time. One that checked nothing has failed."""
        with self.editing() as document:
            part = document["parts"][name]
            outcomes = {check["outcome"] for check in part["checks"].values()} - {"skipped"}
            outcome = "passed" if exit_code == 0 and outcomes == {"passed"} else "failed"
            part["outcome"] = "timed out" if exit_code is None else outcome
            part["exit_code"] = exit_code
            part["seconds"] = round(seconds, 1)

    def finish(self) -> bool:
        """Record whether every part passed, and return that."""
        with self.editing() as document:
            document["passed"] = all(part["outcome"] == "passed" for part in document["parts"].values())
        return document["passed"]
