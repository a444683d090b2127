"""One request of a batch, as it is sent, and as its entry in the manifest holds it."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from visualgen.client.bodies import image_body, video_body
from visualgen.dataset.entries import InputFile, ManifestEntry, Mode
from visualgen.dataset.inputs import copy_input, read_input
from visualgen.dataset.stored import find_input
from visualgen.media.formats import STILLS
from visualgen.request.modes import HINT_KINDS


def seed_from(digest: str) -> int:
    return int(digest[-12:], 16)  # short enough for a spreadsheet to hold


def seed_after_rejections(key: str, count: int) -> int:
    """Derive a row's seed once `count` of its results have been rejected. Stored sets depend on this hash."""
    return seed_from(hashlib.sha256(f"{key} rejected {count}".encode()).hexdigest())


def asks_for_still(fields: dict[str, Any]) -> bool:
    return fields.get("extra_params", {}).get("output_type") == "image"


@dataclass
class BatchRow:
    """A request, or the reason that a table's record could not be made into one."""

    number: int  # from 1
    line: int  # in the table's file
    labels: dict[str, Any]
    fields: dict[str, Any] = field(default_factory=dict)  # with the prompt, the seed and the format
    inputs: dict[str, InputFile] = field(default_factory=dict)  # by role
    paths: dict[str, Path] = field(default_factory=dict)  # where this process can read each of those
    expect_still: bool = False
    key: str | None = None  # None if the row cannot be read
    rejections: int = 0
    problem: str | None = None
    warnings: list[str] = field(default_factory=list)  # about the files that it names

    @classmethod
    def from_entry(cls, folder: Path, entry: ManifestEntry) -> Self:
        """Rebuild a row without its table. The entry must have a `request`, which release 1's lack."""
        return cls(
            number=entry.row,
            line=entry.line,
            labels=entry.labels,
            fields={**(entry.request or {}), "prompt": entry.prompt, "seed": entry.seed},
            inputs=entry.inputs,
            paths={role: find_input(folder, source) or Path(source.path) for role, source in entry.inputs.items()},
            expect_still=entry.expect_still,
            key=entry.key,
        ).after_rejections(len(entry.history))

    def entry_fields(self) -> dict[str, Any]:
        """Return the keys of an entry that describe the row, and not its result."""
        settings = {name: value for name, value in self.fields.items() if name not in ("prompt", "seed")}
        return {
            "row": self.number,
            "line": self.line,
            "key": self.key,
            "prompt": self.fields.get("prompt"),
            "seed": self.fields.get("seed"),
            "image": self.inputs["image"].path if "image" in self.inputs else None,
            "labels": self.labels,
            "mode": self.mode if self.key else None,
            "request": settings if self.key else None,
            "inputs": self.inputs,
            "expect_still": self.expect_still,
        }

    @property
    def extras(self) -> dict[str, Any]:
        return self.fields.get("extra_params", {})

    @property
    def hints(self) -> list[str]:
        return [kind for kind in HINT_KINDS if self.extras.get(kind) not in (None, False)]

    @property
    def is_still(self) -> bool:
        return self.fields["format"] in STILLS or asks_for_still(self.fields)

    @property
    def mode(self) -> Mode:
        if self.extras.get("action_mode"):
            return self.extras["action_mode"]
        if self.hints:
            return "transfer"
        if "video" in self.inputs:
            return "continuation"
        return "image" if self.is_still else "video"

    @property
    def is_plain(self) -> bool:
        """Whether it is a still or a clip from text and an image, which is one request that needs no preparing."""
        return self.mode in ("image", "video")

    def after_rejections(self, count: int) -> Self:
        """Return the row as it is made once `count` results have been rejected."""
        if count == 0:
            return self
        seed = seed_after_rejections(str(self.key), count)
        return replace(self, fields=self.fields | {"seed": seed}, rejections=count)

    def with_inputs_in(self, folder: Path) -> Self:
        """Copy the inputs into a set's folder, and return the row that reads them from there."""
        return replace(self, paths={role: copy_input(folder, role, source) for role, source in self.inputs.items()})

    def body(self) -> dict[str, Any]:
        """Build the HTTP body of a plain row. The image is read again each time, so that rows take little memory."""
        fields = dict(self.fields)
        prompt = fields.pop("prompt")
        seed = fields.pop("seed")
        if self.is_still:
            return image_body(prompt, seed, fields)
        image = read_input("image", self.paths["image"]) if "image" in self.paths else None
        return video_body(prompt, image, seed, fields)

    def file_name(self, format: str) -> str:
        """Name the result's file by the row's id, or else the start of its prompt, and by its key and its attempt."""
        title = str(self.labels.get("id", self.fields["prompt"][:200]))
        words = re.findall(r"[a-z0-9]+", title.lower())
        stem = "-".join(words)[:40].rstrip("-") if words else "row"
        attempt = f"-{self.rejections + 1}" if self.rejections else ""
        return f"{stem}-{self.key}{attempt}.{format}"
