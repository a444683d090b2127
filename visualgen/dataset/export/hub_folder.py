"""Writes Hugging Face's videofolder and imagefolder, which differ only in their files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from visualgen.dataset.export.samples import file_stem
from visualgen.dataset.export.splits import DrawnSplits

if TYPE_CHECKING:
    import pyarrow as pa


def write_hub_folder(drawn: DrawnSplits, metadata: pa.Table, stage: Path) -> list[str]:
    """Write a folder for each split that has rows, and return each sample's path within the export."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    files: list[str] = []
    for split, samples in drawn.by_split.items():
        if not samples:  # the loaders refuse an empty split
            continue
        folder = stage / split
        folder.mkdir()
        names = [f"{file_stem(str(sample.entry.key))}.{sample.exported_format}" for sample in samples]
        for sample, name in zip(samples, names, strict=True):
            sample.write(folder / name)
        table = metadata.slice(len(files), len(samples)).add_column(0, "file_name", pa.array(names, pa.string()))
        pq.write_table(table, folder / "metadata.parquet")
        files += [f"{split}/{name}" for name in names]
    return files
