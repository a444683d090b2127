"""Turns the finished rows of one or more sets into a data set that a trainer can load. See docs/guides/export.md."""

import gc
import importlib.util
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from visualgen.dataset.export.card import write_card
from visualgen.dataset.export.hub_folder import write_hub_folder
from visualgen.dataset.export.lerobot import check_episodes, write_lerobot
from visualgen.dataset.export.merge import check_alike, merge_rows, read_sets
from visualgen.dataset.export.metadata import make_metadata
from visualgen.dataset.export.provenance import copy_inputs, write_receipts
from visualgen.dataset.export.samples import FORMATS, Sample, select_samples
from visualgen.dataset.export.splits import check_shares, draw_splits
from visualgen.dataset.export.swap import check_place, staged_export
from visualgen.dataset.export.words import counted, some_of
from visualgen.errors import RequestError, printable, quote, suggest

__all__ = ["export_sets"]


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Let the garbage collector look only at young objects, such as a decoder's.

    Every row's receipt is held until the end. Searching them all, again and again, took a third of the time of
    10,000 rows, and next to none of 1,000.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@without_full_collections()
def export_sets(
    folders: Sequence[Path],
    out: Path,
    *,
    format: str | None = None,
    splits: Mapping[str, float] | None = None,
    group: str | None = None,
    allow_mixed: bool = False,
    say: Callable[[str], None],
) -> Path:
    """Export the rows of `folders` that are done to `out`, and return `out`. The sets are only read.

    `splits` gives each split's share. Rows with the same value of the label `group` stay in one split; without it,
    those with the same source do. `allow_mixed` lets the folders differ in model or set-up. `say` is given each
    warning, and then a summary.
    """

    def warn(text: str) -> None:
        say(f"Warning: {printable(text)}")

    if format is not None and format not in FORMATS:
        raise RequestError(
            f"export format {quote(format)} is unknown: choose from {', '.join(FORMATS)}{suggest(format, FORMATS)}"
        )
    shares = check_shares(splits)
    require_libraries()
    out = Path(out).expanduser()
    sets = read_sets(folders)
    check_place(out, list(sets))
    if not allow_mixed:
        check_alike(sets)

    rows = merge_rows(sets, warn)
    selection = select_samples(rows, format, warn)
    if selection.format == "lerobot":
        check_episodes(selection.samples)
    drawn = draw_splits(selection.samples, rows, shares, group, warn)
    warn_of_contents(selection.samples, warn)

    with staged_export(out, warn) as stage:
        inputs = copy_inputs(selection.samples, stage, warn)
        metadata = make_metadata(drawn, inputs, warn)
        if selection.format == "lerobot":
            files = write_lerobot(drawn, metadata.table, stage)
        else:
            files = write_hub_folder(drawn, metadata.table, stage)
        write_receipts(drawn.samples, files, stage, warn)
        write_card(selection, drawn, metadata, rows, stage)

    sizes = ", ".join(f"{split} {len(samples):,}" for split, samples in drawn.by_split.items())
    exported = counted(len(selection.samples), FORMATS[selection.format])
    say(printable(f"Exported {exported} to {out} as {selection.format}: {sizes}"))
    return out


def require_libraries() -> None:
    missing = [name for name in ("pandas", "pyarrow") if importlib.util.find_spec(name) is None]
    if missing:
        raise RequestError(f'export cannot run without {" and ".join(missing)}: pip install "visualgen[data]"')


def warn_of_uneven_scoring(samples: Sequence[Sample], warn: Callable[[str], None]) -> None:
    """Point out rows that a scorer, and so a threshold, has not seen, and scores that do not compare."""
    entries = [sample.entry for sample in samples]
    for name in dict.fromkeys(name for entry in entries for name in (*entry.scorers, *entry.score_errors)):
        if lacking := [entry.id for entry in entries if name not in entry.scorers]:
            warn(f"the scorer {name} has not scored {counted(len(lacking), 'row')}: {some_of(lacking)}")
        versions = {entry.scorers[name].version.partition(".")[0] for entry in entries if name in entry.scorers}
        if len(versions - {""}) > 1:
            warn(f"the rows were scored by different versions of {name}: score them again with one")


def warn_of_contents(samples: Sequence[Sample], warn: Callable[[str], None]) -> None:
    """Point out what goes into the export, but may surprise whoever trains on it."""
    flagged = [sample for sample in samples if sample.entry.flags]
    if flagged:
        flags = Counter(flag for sample in flagged for flag in sample.entry.flags or [])
        kinds = ", ".join(f"{count:,} {flag}" for flag, count in flags.most_common())
        warn(f"the export holds {counted(len(flagged), 'row')} with flags ({kinds}): see its column flags")

    warn_of_uneven_scoring(samples, warn)

    models = {sample.model for sample in samples}
    if len(models) > 1:
        warn(f"the rows come from {len(models)} models, which the column model tells apart")
    setups = {sample.setup_name for sample in samples}
    if len(setups) > 1:
        warn(f"the rows come from {len(setups)} set-ups, which the column setup tells apart, and README.md describes")

    ids = Counter(sample.entry.id for sample in samples)
    repeated = [name for name, count in ids.items() if count > 1]
    if repeated:
        warn(f"different rows have the same id ({some_of(repeated)}): the column key tells them apart")
