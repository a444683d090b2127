"""Word lists in NVIDIA's folder layout. A list that cannot be read in full is an error, never a shorter list."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from visualgen.errors import ConfigError, suggest
from visualgen.files import PathLike, read_text

log = logging.getLogger(__name__)

PARTS = ("custom", "exact_match", "whitelist")
DEFAULT = Path(__file__).with_name("default_lists")
GATED = "NVIDIA's own are in the gated Hub repository nvidia/Cosmos-1.0-Guardrail"
LITTER = ("thumbs.db", "desktop.ini")  # Windows leaves these in folders


@dataclass(frozen=True)
class WordLists:
    """Each line is trimmed. Blank ones are kept, because NVIDIA's matcher trips over them."""

    folder: Path
    custom: tuple[str, ...]  # matched with plurals and stand-in letters
    exact: tuple[str, ...]
    allowed: tuple[str, ...]
    categories: Mapping[str, str]  # for each entry of `custom` and `exact`

    @property
    def name(self) -> str:
        return "default" if self.folder == DEFAULT else str(self.folder)

    @property
    def size(self) -> int:
        return len({*self.custom, *self.exact} - {""})

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps([self.custom, self.exact, self.allowed]).encode()).hexdigest()


class Line(NamedTuple):
    entry: str
    category: str  # its file's name, without ".txt"


def gather(folder: Path, custom: list[Line], exact: list[Line], allowed: list[Line]) -> WordLists:
    """Join lines into lists. An entry that stands in several files takes the category of the first."""
    categories: dict[str, str] = {}
    # A blank line matters only in exact_match/, so that is the file to name for one.
    custom_entries = [line for line in custom if line.entry]
    for line in custom_entries + exact:
        categories.setdefault(line.entry, line.category)
    return WordLists(
        folder,
        custom=tuple(line.entry for line in custom),
        exact=tuple(line.entry for line in exact),
        allowed=tuple(line.entry for line in allowed),
        categories=categories,
    )


def read_lines(folder: Path) -> list[Line]:
    """Read every file of one of the three folders, which need not exist."""
    if not folder.exists() and not folder.is_symlink():
        return []
    lines: list[Line] = []
    path = folder
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name.lower() in LITTER:
                continue
            if path.is_dir():
                log.warning("blocklist: %s is not read: as in NVIDIA's layout, lists have no sub-folders", path)
                continue
            text = read_text(path)  # a dangling link raises here
            if text.startswith("version https://git-lfs") or "\0" in text:
                raise ValueError("it is not a word list, but a binary file or a Git LFS pointer")
            category = path.name.removesuffix(".txt")
            lines += [Line(line.strip(), category) for line in text.splitlines()]
    except (OSError, ValueError) as error:
        raise ConfigError(f"blocklist: {path}: {error}") from None
    return lines


def refuse_strays(root: Path) -> None:
    """Raise ConfigError for a misnamed folder or a loose list, which would otherwise be skipped in silence."""
    for path in root.iterdir():
        if path.name in PARTS:
            continue
        hint = suggest(path.name, PARTS)
        is_list = path.suffix == ".txt" and not path.name.upper().startswith(("README", "LICEN", "NOTICE"))
        if hint or is_list:
            raise ConfigError(f"blocklist: {path} would not be read: lists belong in {', '.join(PARTS)}{hint}")


def load_lists(folder: PathLike | None) -> WordLists:
    """Read custom/, exact_match/ and whitelist/ in `folder` or in its blocklist/. None takes the default lists."""
    if folder == "":  # Path would take it for the current folder
        raise ConfigError(f"blocklist: there is no folder ''. {GATED}")
    root = DEFAULT if folder is None else Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise ConfigError(f"blocklist: there is no folder {root}. {GATED}")
    if (root / "blocklist").is_dir():
        root /= "blocklist"
    refuse_strays(root)
    lists = gather(
        root,
        custom=read_lines(root / "custom"),
        exact=read_lines(root / "exact_match"),
        allowed=read_lines(root / "whitelist"),
    )
    if not lists.size:
        raise ConfigError(
            f"blocklist: {root} holds no entries. Put files with one word or phrase a line in its "
            f"custom/ or exact_match/ folder. {GATED}"
        )
    return lists
