"""`vg.batch`, and the data set that it returns. `visualgen batch` is the same work behind flags."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from visualgen.client.bodies import check_count
from visualgen.client.results import Clip
from visualgen.config.args import ConfigLike
from visualgen.dataset.columns import as_data_frame
from visualgen.dataset.manifest import Manifest, lock_folder
from visualgen.dataset.messages import progress, say
from visualgen.dataset.pools import PoolSettings
from visualgen.dataset.pruning import prune
from visualgen.dataset.python_rows import read_python_rows
from visualgen.dataset.rejecting import DEFAULT_RETRIES, Threshold, as_list, find_named, parse_thresholds
from visualgen.dataset.review import notebook_html
from visualgen.dataset.row import BatchRow
from visualgen.dataset.rows import read_rows
from visualgen.dataset.run import BatchRun
from visualgen.dataset.scorer_names import Scorer, read_scorers
from visualgen.dataset.scoring import Scoring
from visualgen.dataset.shards import Shard, parse_shard
from visualgen.dataset.stored import read_set, require_set
from visualgen.dataset.table import read_table
from visualgen.errors import RequestError
from visualgen.files import PathLike
from visualgen.guardrail.policy import Mode
from visualgen.media.formats import check_format

if TYPE_CHECKING:
    import pandas as pd

# A function of a clip and its row, one of vg.scorers, or the name of either.
ScorerLike = Callable[[Clip, dict[str, Any]], Mapping[str, float]] | str | object
BY_NAME = "rejected by name"


def batch(
    rows: Any = None,
    out: PathLike | None = None,
    *,
    scorers: Iterable[ScorerLike] = (),
    reject_if: str | Sequence[str] | None = None,
    retries: int = DEFAULT_RETRIES,
    labels: Sequence[str] = (),
    format: str = "mp4",
    encoding: str | None = None,
    shard: str | None = None,
    url: str | Sequence[str] | None = None,
    ray: str | None = None,
    actors: int | None = None,
    api_key: str | None = None,
    timeout: float | None = None,
    patience: float = 900,
    model: PathLike | None = None,
    config: ConfigLike = None,
    allow_config_change: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    fast: bool = False,
    emulate: bool = False,
    guardrails: Mode = "on",
    blocklist: PathLike | None = None,
    guardrail_networks: bool = False,
    embed_receipt: bool = True,
) -> "DataSet":
    """Make a data set in the folder `out`, or go on with the one that is there. A bad row is reported, not raised.

    `rows` is a table's path, dicts, a DataFrame or `vg.grid(...)`. Without it, the set in `out` is opened as it is.
    `labels` names the columns that are your own. Each of `scorers` is called as `scorer(clip, row)`, and returns
    named numbers. A result of which a threshold in `reject_if` is true, such as "match < 1", is made again with a new
    seed, up to `retries` times.

    The rows are made by a server that is started with `model` (pocket-4step by default) and the options after it,
    which are those of `vg.serve`; or by running servers, at `url`; or by actors on the cluster at the address `ray`.
    """
    if out is None:
        raise RequestError('name the data set\'s folder, as in vg.batch(rows, out="clips")')
    serve_options = {
        "config": config or None,
        "device": device,
        "dtype": dtype,
        "fast": fast,
        "emulate": emulate,
        "guardrails": guardrails,
        "blocklist": blocklist,
        "guardrail_networks": guardrail_networks,
        "embed_receipt": embed_receipt,
    }
    settings = PoolSettings(
        model=model,
        serve_options=serve_options,
        urls=as_list(url or None),
        ray=ray,
        actors=actors,
        api_key=api_key,
        timeout=timeout,
        patience=patience,
        allow_config_change=allow_config_change,
    )
    data = DataSet(out, settings, read_scorers(scorers), parse_thresholds(reject_if), retries)
    part = None if shard is None else parse_shard(shard)
    table_rows = load_rows(rows, data.folder, format, as_list(labels), encoding, part)
    if table_rows is not None or data._scorers or data._thresholds:
        with data._open_run(table_rows, part) as run, run.writing():
            run.make(data._thresholds, retries)
    else:
        require_set(data.folder)
    return data


def load_rows(
    rows: Any, out: Path, format: str, labels: Sequence[str], encoding: str | None, shard: Shard | None
) -> list[BatchRow] | None:
    """Read rows of any kind, and keep those of the shard. Inputs that cells hold themselves are saved in `out`."""
    if rows is None:
        if labels or encoding or shard or format != "mp4":
            raise RequestError("labels, format, encoding and shard describe a table: drop them, or give the table too")
        return None
    if isinstance(rows, str | os.PathLike):
        path = Path(rows).expanduser().absolute()
        table = read_table(path, encoding)
        folder = path.parent
    elif encoding:
        raise RequestError("encoding is for a table's file")
    else:
        table = read_python_rows(rows)
        folder = Path.cwd()
    unread = read_rows(table, folder, check_format(format), labels, out=out)
    for warning in table.warnings:
        say(f"Warning: {warning}")
    return [row for row in progress("Reading", unread, total=len(table.records)) if not shard or shard.holds(row)]


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


class DataSet:
    """A data set's folder, as `vg.batch` returns it. It remembers that call's model, scorers and thresholds."""

    def __init__(
        self, folder: PathLike, settings: PoolSettings, scorers: list[Scorer], thresholds: list[Threshold], retries: int
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._settings = settings
        self._scorers = scorers
        self._thresholds = thresholds
        self._retries = check_count("retries", retries, least=0)

    def table(self) -> "pd.DataFrame":
        """Return a row for each row of the set: its id, status, prompt, seed, labels, scores, flags and file."""
        return as_data_frame(self.folder, read_set(self.folder))

    def score(self, scorers: ScorerLike | Iterable[ScorerLike], *, afresh: bool = False) -> Self:
        """Add scores. With `afresh`, compute them even if these scorers seem to have given them before."""
        added = read_scorers(scorers)
        with self._open_run(scorers=added, afresh=afresh) as run, run.writing():
            replaced = run.score() | {scorer.name for scorer in added}
        self._scorers = [scorer for scorer in self._scorers if scorer.name not in replaced] + added
        return self

    def reject(
        self,
        ids: Any = None,
        *,
        where: str | Sequence[str] | None = None,
        retries: int | None = None,
        reason: str = BY_NAME,
    ) -> Self:
        """Reject some results, and make and score their rows again, with new seeds. `retries=0` only drops them.

        `ids` are rows' ids, the names of files, or some rows of `table()`. `where` is a threshold such as
        "flicker > 3", or a list of them, and applies to the new results too.
        """
        if ids is None and where is None:
            raise RequestError('say what to reject: some ids, or a threshold such as where="match < 1"')
        thresholds = [*self._thresholds, *parse_thresholds(where)]
        retries = self._retries if retries is None else check_count("retries", retries, least=0)
        with self._open_run() as run:
            reasons = find_named(run.manifest, ids, str(reason))
            with run.writing():
                run.reject(reasons, retries)
                run.make(thresholds, retries)
        return self

    def prune(self) -> Self:
        """Delete the files of rejected results, and of rows that the table no longer has. Their history stays."""
        with self._open_run() as run, run.writing():
            prune(run.manifest)
        return self

    def export(
        self,
        out: PathLike,
        *,
        format: str | None = None,
        splits: Mapping[str, float] | None = None,
        group: str | None = None,
    ) -> Path:
        """Write the rows that are done as a `videofolder`, an `imagefolder` or a `lerobot` set, and return its folder.

        `splits` gives each split's share. Clips of one source stay together, or those with one value of the label
        `group`.
        """
        from visualgen.dataset.export import export_sets

        return export_sets([self.folder], Path(out).expanduser(), format=format, splits=splits, group=group, say=say)

    def __repr__(self) -> str:
        return f"<data set in {short_path(self.folder)}, of {Manifest(self.folder, None).summary()}>"

    def _repr_html_(self) -> str:
        return notebook_html(short_path(self.folder), read_set(self.folder))

    @contextlib.contextmanager
    def _open_run(
        self,
        rows: list[BatchRow] | None = None,
        shard: Shard | None = None,
        *,
        scorers: list[Scorer] | None = None,
        afresh: bool = False,
        only_to_check: bool = False,
    ) -> Iterator[BatchRun]:
        """Lock the folder, read its manifest, and check any `rows`."""
        if rows is None:
            require_set(self.folder)
        with contextlib.nullcontext() if only_to_check else lock_folder(self.folder):
            manifest = Manifest(self.folder, rows, shard)
            if scorers is None:  # what they read may have been edited since the last run
                self._scorers = read_scorers([scorer.function for scorer in self._scorers])
            scoring = Scoring(manifest, self._scorers if scorers is None else scorers, afresh=afresh)
            run = BatchRun(manifest, rows, self._settings, scoring)
            if rows is not None:
                run.check()
            yield run
