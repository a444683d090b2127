"""Chooses the rows that go into an export, and writes each one's result as a file that loaders read."""

import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from visualgen.dataset.entries import ManifestEntry, MediaShape
from visualgen.dataset.export.merge import StoredRow
from visualgen.dataset.export.words import counted, some_of, without_folders
from visualgen.dataset.setups import Setup, setup_of
from visualgen.dataset.stored import inside, open_result, sha256_of
from visualgen.dataset.whole import measure_whole
from visualgen.errors import RequestError, quote
from visualgen.media.formats import CLIPS, STILLS, decode, decode_extras, encode, format_of

FORMATS = {"videofolder": "clip", "imagefolder": "still", "lerobot": "episode"}  # and what each calls a sample
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Actions:
    rows: np.ndarray  # float32 (steps, width). Row i leads from frame i to frame i + 1
    units: str
    domain: str | None


@dataclass(eq=False)
class Sample:
    """A row that is done, and whose file is whole."""

    folder: Path
    entry: ManifestEntry
    shape: MediaShape
    actions: Actions | None

    @cached_property
    def path(self) -> Path:
        return inside(self.folder, str(self.entry.file))

    @cached_property
    def stored_format(self) -> str:
        return format_of(self.path)

    @property
    def is_still(self) -> bool:
        return self.stored_format not in CLIPS and self.shape.frame_rate is None and self.shape.num_frames == 1

    @property
    def exported_format(self) -> str:
        if self.stored_format in STILLS:
            return self.stored_format
        return "png" if self.is_still else "mp4"

    @cached_property
    def setup(self) -> Setup | None:
        return setup_of(self.entry.receipt)

    @cached_property
    def setup_name(self) -> str:
        return self.setup.name if self.setup else UNKNOWN

    @cached_property
    def model(self) -> str:
        """The model's name and fingerprint. A server may have given a path for the name."""
        model = self.entry.model
        if model is None:
            return UNKNOWN
        return str(model.model_copy(update={"name": without_folders(model.name)}))

    def write(self, target: Path) -> None:
        """Copy the result to `target`, or convert it, with its sound, if loaders do not read its format."""
        if self.exported_format == self.stored_format:
            shutil.copyfile(self.path, target)
            return
        data = self.path.read_bytes()
        try:
            frames = decode(data, self.stored_format)
            extras = decode_extras(data, self.stored_format)
            converted = encode(
                frames, self.exported_format, self.shape.frame_rate, audio=extras.audio, sample_rate=extras.sample_rate
            )
        except Exception as error:  # encoders raise many kinds
            raise RequestError(
                f"row {quote(self.entry.id)} could not be converted to {self.exported_format}: {error}"
            ) from None
        target.write_bytes(converted)


@dataclass(frozen=True)
class Selection:
    format: str
    samples: list[Sample]  # in the table's order
    left_out: dict[str, list[str]]  # ids, by the reason


def file_stem(digest: str) -> str:
    """Name a file after a row's key or an input's hash. Hexadecimal digits cannot spell a split's name, or a path."""
    if re.fullmatch("[0-9a-f]{1,64}", digest):
        return digest[:16]
    return hashlib.sha256(digest.encode(errors="backslashreplace")).hexdigest()[:16]


def select_samples(rows: Sequence[StoredRow], format: str | None, warn: Callable[[str], None]) -> Selection:
    """Keep the rows that are done, whole and of the format's kind, and warn of the rest. Chooses a missing format."""
    left_out: dict[str, list[str]] = defaultdict(list)
    finished: list[Sample] = []
    for folder, entry in rows:
        if entry.status == "rejected":
            left_out["rejected"].append(entry.id)
        elif entry.status != "done":
            left_out[f"not done ({entry.status})"].append(entry.id)
        elif format_of(str(entry.file)) == "pt":
            left_out["stored as pt, which only torch reads"].append(entry.id)
        else:
            try:
                finished.append(read_sample(folder, entry))
            except RequestError:
                left_out["damaged"].append(entry.id)

    if format is None:
        format = "imagefolder" if all(sample.is_still for sample in finished) else "videofolder"
    samples = []
    for sample in finished:
        reason = why_unfit(sample, format)
        if reason:
            left_out[reason].append(sample.entry.id)
        else:
            samples.append(sample)

    accounts = [f"{counted(len(ids), 'row')} as {reason}: {some_of(ids)}" for reason, ids in left_out.items()]
    if not samples:
        cause = f"Left out {'; '.join(accounts)}" if accounts else "The manifest has no rows"
        raise RequestError(f"there is nothing to export. {cause}")
    for account in accounts:
        warn(f"left out {account}")
    return Selection(format, samples, dict(left_out))


def why_unfit(sample: Sample, format: str) -> str | None:
    if format == "imagefolder":
        return None if sample.is_still else "the wrong kind (imagefolder takes no clips)"
    if sample.is_still:
        return f"the wrong kind ({format} takes no stills)"
    if format == "lerobot" and sample.actions is None:
        return "the wrong kind (lerobot takes only rows with actions)"
    return None


def read_sample(folder: Path, entry: ManifestEntry) -> Sample:
    """Describe a finished row. Raises RequestError if its files are damaged."""
    path = inside(folder, str(entry.file))
    if entry.sha256 and sha256_of(path) != entry.sha256:
        raise RequestError(f"{entry.file} has changed since it was made")
    shape = entry.shape or measure_whole(path.read_bytes(), format_of(path))  # release 1 never decoded its files
    assert shape is not None  # only the pt format has none
    return Sample(folder, entry, shape, read_actions(folder, entry))


def read_actions(folder: Path, entry: ManifestEntry) -> Actions | None:
    """Read a row's actions from the file beside its clip, or else from its safetensors file."""
    receipt = entry.receipt or {}
    if entry.actions_file:
        try:
            stated = json.loads(inside(folder, entry.actions_file).read_bytes())
            rows = np.array(stated["action"], np.float32)
        except (ValueError, LookupError, TypeError) as error:
            raise RequestError(f"{entry.actions_file} cannot be read: {error}") from None
    elif format_of(str(entry.file)) == "safetensors":
        stated = receipt.get("units") or {}
        stored = open_result(folder, entry).actions
        if stored is None:
            return None
        rows = stored.astype(np.float32)
    else:
        return None
    if rows.ndim != 2 or rows.size == 0 or not np.isfinite(rows).all():
        raise RequestError(f"the actions of {entry.file} are not rows of finite numbers")

    asked = (receipt.get("request") or {}).get("actions") or {}
    names = (stated.get("domain"), asked.get("domain_name"), asked.get("domain_id"))
    domain = next((str(name) for name in names if name is not None), None)
    return Actions(rows, stated.get("units") or "model", domain)
