"""Brings along what each sample was made from, and the receipt that says how."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from visualgen.dataset.entries import InputFile, strict_json
from visualgen.dataset.export.samples import Sample, file_stem
from visualgen.dataset.export.words import counted, some_of, without_folders
from visualgen.dataset.stored import find_input, sha256_of
from visualgen.request.replay import find_receipt

INPUTS = "inputs"  # outside the splits' folders, where loaders do not look for samples
RECEIPTS = "receipts.jsonl"
CopiedInputs = dict[str, str]  # paths within the export, by sha256


def copy_inputs(samples: Sequence[Sample], stage: Path, warn: Callable[[str], None]) -> CopiedInputs:
    """Copy each input once, and warn of those that no folder has."""
    copied: CopiedInputs = {}
    sought = {
        (sample.folder, source.path, source.sha256): source
        for sample in samples
        for source in sample.entry.inputs.values()
    }
    for (folder, _, _), source in sought.items():
        found = None if source.sha256 in copied else find_input(folder, source)
        if found and sha256_of(found) == source.sha256:  # a set's copy may be damaged, or link to another file
            copied[source.sha256] = name_input(source)
            (stage / INPUTS).mkdir(exist_ok=True)
            shutil.copyfile(found, stage / copied[source.sha256])

    missing: dict[Path, list[str]] = defaultdict(list)
    for folder, path, sha256 in sought:
        if sha256 not in copied:
            missing[folder].append(path)
    for folder, paths in missing.items():
        warn(
            f"the export lacks {counted(len(paths), 'input')} of which {folder} has no intact copy: "
            f"{some_of(paths)}. Run the batch once with its table, which copies them in, and export again"
        )
    return copied


def name_input(source: InputFile) -> str:
    suffix = Path(source.copied_to).suffix.lower()
    # One file that ends in .eval makes Hugging Face's loader take the whole folder for logs.
    if suffix == ".eval" or not re.fullmatch(r"\.[a-z0-9]{1,16}", suffix):
        suffix = ".bin"
    return f"{INPUTS}/{file_stem(source.sha256)}{suffix}"


def write_receipts(samples: Sequence[Sample], files: Sequence[str], stage: Path, warn: Callable[[str], None]) -> None:
    """Write a line for each sample, whose place in the export `files` gives. Absolute paths lose their folders."""
    revealing = []
    with (stage / RECEIPTS).open("w", encoding="ascii") as receipts:
        for sample, file in zip(samples, files, strict=True):
            entry = sample.entry
            receipt = without_folders(entry.receipt)
            receipts.write(strict_json({"id": entry.id, "key": entry.key, "file": file, "receipt": receipt}) + "\n")
            if receipt != entry.receipt and embeds_path(stage / file):
                revealing.append(entry.id)
    if revealing:
        warn(
            f"the receipt inside {counted(len(revealing), 'file')} names a path on the machine that made it, and files "
            f"are copied as they are: {some_of(revealing)}. A batch with --no_embed_receipt embeds none"
        )


def embeds_path(file: Path) -> bool:
    """Say whether a result carries a receipt of its own, with an absolute path in it."""
    embedded = find_receipt(file.read_bytes())
    return embedded != without_folders(embedded)
