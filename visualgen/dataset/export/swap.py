"""Builds an export beside its place and swaps it in, keeping whatever a user has added to an earlier one.

The work happens in a hidden folder next to `out`. It holds `new`, and for a moment `old`, the earlier export. If a
process is killed there, the next export to the same place first finishes or undoes the swap.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from visualgen import __version__
from visualgen.dataset.stored import FILES, INPUTS, sha256_of
from visualgen.errors import RequestError

MARKER = ".visualgen-export.json"
CARD = "README.md"


class Marker(BaseModel):
    """Marks a folder as our export, and says which of its files a later one may delete."""

    format: Literal[1] = 1
    visualgen: str = __version__
    card_sha256: str
    files: list[str]


def read_marker(folder: Path) -> Marker:
    try:
        return Marker.model_validate_json((folder / MARKER).read_bytes())
    except FileNotFoundError:
        raise RequestError(f"{folder} is not empty, and is not an earlier export: choose another folder") from None
    except ValidationError:
        raise RequestError(f"{folder / MARKER} is damaged, or from a newer visualgen: choose another folder") from None


def check_place(out: Path, sets: Sequence[Path]) -> None:
    """Refuse an `out` whose replacement would harm a set or someone's files. `sets` are resolved paths."""
    out = out.resolve()
    for folder in sets:
        if folder.is_relative_to(out):
            raise RequestError(f"an export to {out} would replace the set in {folder}: choose another folder")
        if any(out.is_relative_to(folder / name) for name in (FILES, INPUTS)):
            raise RequestError(f"{out} is among the files of the set in {folder}: choose another folder")
    if not out.exists():
        return
    if not out.is_dir():
        raise RequestError(f"{out} is a file, and an export is a folder: choose another name")
    if any(out.iterdir()):
        read_marker(out)
    if out.is_mount():
        raise RequestError(f"{out} is a mount point, which an export cannot replace: name a new folder inside it")
    if Path.cwd().is_relative_to(out):
        raise RequestError(f"an export replaces {out} whole, so it cannot run from within that folder")


@contextmanager
def staged_export(out: Path, warn: Callable[[str], None]) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the block ends without an error."""
    out = out.resolve()  # a link stays a link
    work = out.with_name(f".{out.name}.exporting")
    new = work / "new"
    old = work / "old"
    with locked(work, out):
        settle(old, out)
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        try:
            yield new
            write_marker(new)
            if out.exists():
                shutil.copymode(out, new)
                if any(out.iterdir()):
                    make_way(out, new, warn)
                    out.rename(old)
            new.rename(out)
        finally:
            settle(old, out)
            shutil.rmtree(new, ignore_errors=True)


@contextmanager
def locked(work: Path, out: Path) -> Iterator[None]:
    """Make the work folder and keep other exports out of it. It is removed afterwards, if it is empty."""
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise RequestError(f"another export is writing to {out}") from None
    try:
        yield
    finally:
        (work / "lock").unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            work.rmdir()


def write_marker(folder: Path) -> None:
    files = [
        (Path(parent).relative_to(folder) / name).as_posix() for parent, _, names in os.walk(folder) for name in names
    ]
    marker = Marker(card_sha256=card_digest(folder), files=sorted(files))
    (folder / MARKER).write_text(json.dumps(marker.model_dump()) + "\n", encoding="ascii")


def card_digest(folder: Path) -> str:
    return sha256_of(folder / CARD)


def find_added(export: Path) -> list[str]:
    """List what a user has added to an export. A folder of theirs, such as .git, counts as one thing."""
    our_files = {MARKER, *read_marker(export).files}
    our_folders = {str(parent) for name in our_files for parent in PurePosixPath(name).parents}
    added = []
    unvisited = [""]
    while unvisited:
        prefix = unvisited.pop()
        with os.scandir(export / prefix) as children:
            for child in children:
                name = prefix + child.name
                is_folder = child.is_dir(follow_symlinks=False)
                if is_folder and name in our_folders:
                    unvisited.append(f"{name}/")
                elif is_folder or name not in our_files:
                    added.append(name)
    return added


def make_way(earlier: Path, new: Path, warn: Callable[[str], None]) -> None:
    """Check that a user's additions will fit into the new export, and keep a data card that they have edited."""
    for name in find_added(earlier):
        if os.path.lexists(new / name):
            raise RequestError(f"{earlier / name} is not from an export, and the new one needs that name: move it")
    if (earlier / CARD).is_file() and card_digest(earlier) != read_marker(earlier).card_sha256:
        kept = earlier / f"README.edited-{card_digest(earlier)[:8]}.md"
        shutil.copyfile(earlier / CARD, kept)
        warn(f"{CARD} was edited since the last export, so that version is kept as {kept}")


def settle(old: Path, out: Path) -> None:
    """End a swap: put the earlier export back if no new one took its place, or else move the user's files over."""
    if not old.exists():
        return
    if not out.exists() or not any(out.iterdir()):
        old.rename(out)
        return
    if (old / MARKER).exists():
        for name in find_added(old):
            if os.path.lexists(out / name):
                raise RequestError(f"an export was cut short, and left your {old / name}: move it, and export again")
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (old / name).rename(out / name)
        (old / MARKER).unlink()  # from here on, all that is left is ours
    shutil.rmtree(old)
