"""Runs an export, and reads it back with other people's code."""

import json
import os
import subprocess
import sys

import pyarrow.parquet as pq

from visualgen.dataset.export import export_sets

ALL_TRAIN = {"train": 1}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


def export(folders, out, **options):
    """Export, and return all that was said."""
    said = []
    folders = folders if isinstance(folders, list) else [folders]
    assert export_sets(folders, out, say=said.append, **options) == out
    return "\n".join(said)


def read_rows(out):
    """Return each row of a videofolder or an imagefolder by its id, with its `split` and its file's `path`."""
    rows = {}
    for table in sorted(out.glob("*/metadata.parquet")):
        for row in pq.ParquetFile(table).read().to_pylist():
            rows[row["id"]] = row | {"split": table.parent.name, "path": table.parent / row["file_name"]}
    return rows


def splits_by_id(out):
    return {name: row["split"] for name, row in read_rows(out).items()}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_offline(script, *arguments, home, python=sys.executable, variables=None):
    """Run a script that may reach no host and keeps its caches in `home`, and return the JSON that it prints last."""
    environment = os.environ | OFFLINE | {"HF_HOME": str(home)} | (variables or {})
    command = [python, str(script), *map(str, arguments)]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return json.loads(finished.stdout.splitlines()[-1])
