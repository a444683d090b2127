"""Word lists in NVIDIA's folder layout. A list that cannot be read in full is an error, never a shorter list."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from visualgen.errors import ConfigError, excerpt, printable, quote
from visualgen.files import PathLike
from visualgen.guardrail.entries import Objection, entry_of, find_objections
from visualgen.guardrail.folders import find_root, list_files, read_lines, refusal, warn
from visualgen.guardrail.words import allowed_spellings, spell

DEFAULT = Path(__file__).with_name("default_lists")
GATED = "NVIDIA's own are in the gated Hub repository nvidia/Cosmos-1.0-Guardrail"
SHOWN_LINES = 5  # of one file's objections


class Entries(NamedTuple):
    """The entries of each folder, each once."""

    custom: list[str]
    exact: list[str]
    allowed: list[str]


@dataclass(frozen=True)
class WordLists:
    """The lines as NVIDIA's matcher reads them: trimmed, with blank ones and comments kept. Ours takes `entries`."""

    folder: Path
    custom: tuple[str, ...]  # matched with plurals and stand-in letters
    exact: tuple[str, ...]
    allowed: tuple[str, ...]
    categories: Mapping[str, str]  # for each line and entry of `custom` and `exact`

    @property
    def name(self) -> str:
        return "default" if self.folder == DEFAULT else str(self.folder)

    @cached_property
    def entries(self) -> Entries:
        return Entries(entries_of(self.custom), entries_of(self.exact), entries_of(self.allowed))

    @cached_property
    def in_force(self) -> Entries:
        """Leave out what the whitelist cancels, and count an entry that is in both other folders under custom/."""
        allowed = allowed_spellings(self.entries.allowed)
        custom = [entry for entry in self.entries.custom if spell(entry) not in allowed]
        in_custom = set(custom)
        exact = [entry for entry in self.entries.exact if entry not in in_custom and spell(entry) not in allowed]
        return Entries(custom, exact, [entry for entry in self.entries.allowed if spell(entry)])

    @property
    def size(self) -> int:
        """How many entries block a prompt."""
        return len(self.in_force.custom) + len(self.in_force.exact)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps([self.custom, self.exact, self.allowed]).encode()).hexdigest()

    def describe(self) -> str:
        """Say how many entries of each kind are in force."""
        custom, exact, allowed = map(len, self.in_force)
        source = "the default lists" if self.folder == DEFAULT else printable(self.name)
        entries = "1 entry" if self.size == 1 else f"{self.size} entries"
        return f"{entries} in force from {source} ({custom} custom, {exact} exact_match), and {allowed} in whitelist"


class Line(NamedTuple):
    entry: str
    category: str  # its file's name, without ".txt"


def entries_of(lines: Iterable[str]) -> list[str]:
    return [entry for entry in dict.fromkeys(map(entry_of, lines)) if entry]


def gather(folder: Path, custom: list[Line], exact: list[Line], allowed: list[Line]) -> WordLists:
    """Join lines into lists. An entry that stands in several files takes the category of the first."""
    categories: dict[str, str] = {}
    # A blank line matters only in exact_match/, so that is the file to name for one.
    custom_entries = [line for line in custom if line.entry]
    for line in custom_entries + exact:
        categories.setdefault(line.entry, line.category)
        if entry := entry_of(line.entry):
            categories.setdefault(entry, line.category)
    return WordLists(
        folder,
        custom=tuple(line.entry for line in custom),
        exact=tuple(line.entry for line in exact),
        allowed=tuple(line.entry for line in allowed),
        categories=categories,
    )


def read_folder(folder: Path, allowed: set[str] | None) -> list[Line]:
    """Read and check every list of one folder. `allowed` is what the whitelist spells, or None for the whitelist."""
    all_lines: list[Line] = []
    for path in list_files(folder):
        lines = read_lines(path)
        objections = find_objections(lines, is_table=path.suffix.lower() in (".csv", ".tsv"))
        entries = {number: entry for number, text in lines if (entry := entry_of(text))}
        for number, entry in entries.items():
            if allowed is None and not spell(entry):
                says = "allows nothing, as it starts or ends with a symbol: remove the symbol"
                objections.append(Objection(number, f"{quote(entry)} {says}", refuses=False))
            elif allowed and spell(entry) in allowed:
                says = "is not in force, as the whitelist has it too"
                objections.append(Objection(number, f"{quote(entry)} {says}", refuses=False))
        report(path, objections)
        if not entries and allowed is not None:
            warn(path, " holds no entries")
        all_lines += [Line(line.text, path.name.removesuffix(".txt")) for line in lines]
    return all_lines


def report(path: Path, objections: list[Objection]) -> None:
    """Raise ConfigError for the first line that is refused. If none is, log the first few warnings."""
    refused = [objection for objection in objections if objection.refuses]
    if refused:
        first, *others = refused
        more = f". Also refused: {name_lines(others)}" if others else ""
        raise refusal(path, f": line {first.number}: {first.message}{more}")
    for objection in objections[:SHOWN_LINES]:
        warn(path, f": line {objection.number}: {objection.message}")
    if others := objections[SHOWN_LINES:]:
        warn(path, f": look also at {name_lines(others)}")


def name_lines(objections: list[Objection]) -> str:
    numbers = ", ".join(str(objection.number) for objection in objections[:SHOWN_LINES])
    if len(objections) > SHOWN_LINES:
        numbers += f" and {len(objections) - SHOWN_LINES:,} more"
    return f"line {numbers}" if len(objections) == 1 else f"lines {numbers}"


def load_lists(folder: PathLike | None) -> WordLists:
    """Read custom/, exact_match/ and whitelist/ in `folder` or in its blocklist/. None takes the default lists."""
    if folder == "":  # Path would take it for the current folder
        raise ConfigError(f"blocklist: there is no folder ''. {GATED}")
    root = DEFAULT if folder is None else Path(folder).expanduser().absolute()
    if root.is_file():
        raise refusal(root, " is a file: put it in a folder called custom, and pass the folder that holds that one")
    if not root.is_dir():
        raise ConfigError(f"blocklist: there is no folder {excerpt(root)}. {GATED}")
    try:
        root = find_root(root)
        whitelist = read_folder(root / "whitelist", allowed=None)
        allowed = allowed_spellings(entries_of(line.entry for line in whitelist))
        custom = read_folder(root / "custom", allowed)
        exact = read_folder(root / "exact_match", allowed)
    except OSError as error:
        raise refusal(Path(error.filename or root), f" cannot be read as a folder: {error.strerror}") from None
    lists = gather(root, custom=custom, exact=exact, allowed=whitelist)
    if not lists.size:
        raise refusal(
            root,
            " holds no entries that are in force. Put files with one word or phrase a line in its "
            f"custom/ or exact_match/ folder. {GATED}",
        )
    return lists
