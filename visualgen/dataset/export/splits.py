"""Puts each row in a group, and each group in a split by the hash of its name.

Users compare runs across exports, so neither a group's name nor the hash may ever change.
"""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import PurePath

from visualgen.dataset.entries import InputFile, ManifestEntry
from visualgen.dataset.export.merge import StoredRow
from visualgen.dataset.export.samples import Sample
from visualgen.dataset.export.words import as_text, counted, some_of
from visualgen.dataset.stored import inside, sha256_of
from visualgen.errors import RequestError, quote, suggest

# Hugging Face's loaders find no other names in a folder. Groups are dealt out in this order.
DEFAULT_SHARES = {"train": 0.8, "validation": 0.1, "test": 0.1}
NOT_PICTURES = ("actions", "stats")  # the roles of inputs that are no source
FAR_FACTOR = 2  # a split is far from its share if it has half or twice as many rows,
FAR_DIFFERENCE = 0.15  # or is off by this part of all rows
LARGE_GROUP = 0.1  # the part of all rows from which one group is named as the cause


@dataclass(frozen=True)
class DrawnSplits:
    shares: dict[str, float]
    label: str | None  # the label that decides the groups, if any
    by_split: dict[str, list[Sample]]  # each in the table's order, and perhaps empty
    groups: dict[Sample, str]
    are_named: bool  # by the label's values, so that no hash was drawn

    @cached_property
    def samples(self) -> list[Sample]:
        """Every sample, split after split, which is their order in the export."""
        return [sample for samples in self.by_split.values() for sample in samples]


def check_shares(splits: Mapping[str, float] | None) -> dict[str, float]:
    """Return the splits that have a share, in their fixed order."""
    if splits is None:
        return dict(DEFAULT_SHARES)
    if not isinstance(splits, Mapping):
        raise RequestError(f"splits must give each name a share, as in {DEFAULT_SHARES} (got {quote(splits)})")
    for name, share in splits.items():
        if name not in DEFAULT_SHARES:
            raise RequestError(
                f"split {quote(name)} is unknown: loaders find only {', '.join(DEFAULT_SHARES)}"
                + suggest(name, DEFAULT_SHARES)
            )
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= share <= 1:
            raise RequestError(f"the share of {name} must be a number from 0 to 1 (got {quote(share)})")
    total = sum(splits.values())
    if not math.isclose(total, 1, abs_tol=1e-6):
        raise RequestError(f"the splits' shares must add up to 1 (got {total:g})")
    return {name: float(splits[name]) for name in DEFAULT_SHARES if splits.get(name)}


def split_of(group: str, shares: Mapping[str, float]) -> str:
    """Turn a group's hash into a point from 0 to 1, and return the split whose share covers it."""
    point = int.from_bytes(hashlib.sha256(group.encode()).digest()[:8]) / 2**64
    for name, share in shares.items():
        point -= share
        if point < 0:
            return name
    return list(shares)[-1]  # the shares may add up to a hair under 1


def draw_splits(
    samples: Sequence[Sample],
    rows: Sequence[StoredRow],
    shares: dict[str, float],
    label: str | None,
    warn: Callable[[str], None],
) -> DrawnSplits:
    """Give each sample its split. Of `rows`, even one that is left out may be the source of a sample.

    If every value of `label` is a split's name, the user has chosen the splits.
    """
    lineage = Lineage(rows)
    sources = {sample: lineage.group_of(sample.entry) for sample in samples}
    groups = sources if label is None else sources | groups_by_label(samples, label, warn)

    by_split: dict[str, list[Sample]] = {name: [] for name in shares}
    splits_of_source: dict[str, set[str]] = defaultdict(set)
    names_splits = {group.removeprefix("label:") for group in groups.values()} <= shares.keys()
    for sample in samples:
        split = groups[sample].removeprefix("label:") if names_splits else split_of(groups[sample], shares)
        by_split[split].append(sample)
        splits_of_source[sources[sample]].add(split)
    parted = sum(len(splits) > 1 for splits in splits_of_source.values())
    if parted:
        warn(f"grouping by {quote(label)} puts the rows of {counted(parted, 'source')} in more than one split")

    drawn = DrawnSplits(shares, label, by_split, groups, names_splits)
    if not names_splits:
        warn_of_uneven_splits(drawn, warn)
    return drawn


def source_of(entry: ManifestEntry) -> InputFile | None:
    """Return a row's source video, or else its first frame, or else a hint that it supplied."""
    hints = sorted(role for role in entry.inputs if role not in NOT_PICTURES)
    return next((entry.inputs[role] for role in ("video", "image", *hints) if role in entry.inputs), None)


class Lineage:
    """Follows a row back through the rows whose results it was made from."""

    def __init__(self, rows: Sequence[StoredRow]) -> None:
        self.rows = rows
        self.by_key = {entry.key: entry for _, entry in rows if entry.key}
        self.groups: dict[str | None, str] = {}  # by key

    @cached_property
    def by_result(self) -> dict[str, ManifestEntry]:
        """Each finished row, by its file's sha256. Release 1 stored none, so its files are read, if need be."""
        found: dict[str, ManifestEntry] = {}
        for folder, entry in self.rows:
            if entry.status == "done":
                found.setdefault(entry.sha256 or sha256_of(inside(folder, str(entry.file))), entry)
        return found

    def parent_of(self, entry: ManifestEntry) -> ManifestEntry | None:
        source = source_of(entry)
        if source is None:
            return None
        # A result's name holds its row's key, which still tells once that row has been rejected and made again.
        for word in re.findall("[0-9a-f]+", PurePath(source.path).name):
            if word in self.by_key:
                return self.by_key[word]
        return self.by_result.get(source.sha256)

    def group_of(self, entry: ManifestEntry) -> str:
        """Name the group of a row's oldest ancestor: after its source, or without one, after its key."""
        line = {entry.key}
        while entry.key not in self.groups:
            parent = self.parent_of(entry)
            if parent is None or parent.key in line:
                source = source_of(entry)
                self.groups[entry.key] = as_text(f"source:{source.sha256[:16]}" if source else f"row:{entry.key}")
            else:
                line.add(parent.key)
                entry = parent
        group = self.groups[entry.key]
        self.groups.update(dict.fromkeys(line, group))
        return group


def groups_by_label(samples: Sequence[Sample], label: str, warn: Callable[[str], None]) -> dict[Sample, str]:
    """Name the group of each sample that has a value for `label`."""
    groups = {}
    for sample in samples:
        value = sample.entry.labels.get(label)
        if isinstance(value, float) and value.is_integer():  # a CSV's "7" is JSON's 7, and a DataFrame's 7.0
            value = int(value)
        for source in sample.entry.inputs.values():
            if value == source.path:  # a file's content names it, wherever it is
                value = source.sha256[:16]
        if value is not None and value != "":
            groups[sample] = f"label:{as_text(value)}"
    if not groups:
        known = list(dict.fromkeys(name for sample in samples for name in sample.entry.labels))
        choices = f"the labels are {some_of(known)}{suggest(label, known)}" if known else "the rows have no labels"
        raise RequestError(f"no row has a value for the label {quote(label)} to group by: {choices}")
    lacking = [sample.entry.id for sample in samples if sample not in groups]
    if lacking:
        warn(f"grouped {counted(len(lacking), 'row')} by source, for lack of {quote(label)}: {some_of(lacking)}")
    return groups


def warn_of_uneven_splits(drawn: DrawnSplits, warn: Callable[[str], None]) -> None:
    total = len(drawn.samples)
    problems = []
    for name, share in drawn.shares.items():
        part = len(drawn.by_split[name]) / total
        if part == 0:
            problems.append(f"{name} is empty, so it is left out")
        elif not share / FAR_FACTOR <= part <= share * FAR_FACTOR or abs(part - share) > FAR_DIFFERENCE:
            problems.append(f"{name} has {part:.0%} of the rows, not {100 * share:g}%")
    if problems:
        warn(f"the splits are uneven: {'; '.join(problems)}. {explain_unevenness(drawn)}")


def explain_unevenness(drawn: DrawnSplits) -> str:
    total = len(drawn.samples)
    sizes = Counter(drawn.groups.values())
    [(largest, size)] = sizes.most_common(1)
    if size == 1 or size < LARGE_GROUP * total:
        return f"Splits are drawn by chance, group by group, and the rows form only {counted(len(sizes), 'group')}"

    rows = f"All {total:,} rows" if size == total else f"{size:,} of the {total:,} rows"
    if largest.startswith("label:"):
        value = quote(largest.removeprefix("label:"))
        return f"{rows} have {value} for {quote(drawn.label)}, and stay together: group by a label with more values"
    member = next(sample.entry for sample in drawn.samples if drawn.groups[sample] == largest)
    source = "first frame" if source_of(member) and source_of(member) is member.inputs.get("image") else "source"
    return f"{rows} start from one {source}, and stay together: use more sources, or group by a label, such as id"
