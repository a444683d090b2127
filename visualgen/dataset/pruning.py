"""Deletes the files that a set no longer uses."""

from collections.abc import Iterator
from pathlib import Path

from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.manifest import Manifest
from visualgen.dataset.messages import say
from visualgen.dataset.stored import FILES, INPUTS, inside, without_result


def prune(manifest: Manifest) -> None:
    """Delete rejected results, and retired ones with the inputs that only they have. Every history stays."""
    retired = manifest.retired
    unread = sum(entry.key is None for entry in manifest.entries)
    if retired and unread:  # as when the disk that holds their first frames is not mounted
        say(f"Warning: the retired results are kept, as they may belong to the {unread} row(s) that cannot be read")
        retired = []

    attempts = [attempt for entry in (*manifest.entries, *manifest.retired) for attempt in entry.history]
    unused = {name for attempt in attempts for name in (attempt.file, attempt.actions_file)}
    unused.update(name for entry in retired for name in files_of(entry))
    unused.difference_update(name for entry in manifest.entries for name in files_of(entry))
    paths = [inside(manifest.folder, name) for name in unused if name and Path(name).parts[0] in (FILES, INPUTS)]
    sizes = {path: path.stat().st_size for path in paths if path.is_file()}
    for path in sizes:
        path.unlink()

    for attempt in attempts:
        attempt.pruned = True
    if retired:
        manifest.retired = [without_result(entry) if entry.file else entry for entry in retired if entry.history]
    say(f"Pruned {len(sizes)} file(s), of {sum(sizes.values()) / 2**20:,.1f} MiB")


def files_of(entry: ManifestEntry) -> Iterator[str | None]:
    yield entry.file
    yield entry.actions_file
    yield from (source.copied_to for source in entry.inputs.values())
