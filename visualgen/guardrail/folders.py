"""Finds and reads the files of a folder of word lists. A file that may be a list is never passed over in silence."""

import logging
import re
from pathlib import Path

from visualgen.errors import ConfigError, printable, suggest
from visualgen.files import MAX_TEXT_BYTES, detect_and_decode, read_bytes
from visualgen.guardrail.entries import AS_PLAIN_TEXT, NumberedLine

log = logging.getLogger(__name__)

PARTS = ("custom", "exact_match", "whitelist")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".rtf", ".doc", ".docx", ".odt", ".xls", ".xlsx", ".ods")
# What systems, Git and open editors leave in folders. Names that start with ".." are a Kubernetes volume's own.
LITTER = re.compile(
    r"thumbs\.db|desktop\.ini|__macosx|@eadir|~\$.*|\.(ds_store|directory|keep|editorconfig|(git|nfs|[._#~]).*)"
    r"|\..*\.(sw[a-p]|kate-swp|un~|partial)",
    re.IGNORECASE,
)
BACKUP = re.compile(r".*(~|\.bak|\.old|\.orig|\.save)|#.*#", re.IGNORECASE)
BESIDE_LISTS = re.compile(r"nltk_data|(readme|licen|notice).*", re.IGNORECASE)
# How files begin that are not text.
NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet, a document or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer, whose file `git lfs pull` fetches",
}


def refusal(path: Path, cause: str) -> ConfigError:
    return ConfigError(printable(f"blocklist: {path}{cause}"))


def warn(path: Path, cause: str) -> None:
    log.warning("%s", printable(f"blocklist: {path}{cause}"))


def find_root(folder: Path) -> Path:
    """Return the folder that holds custom/ and the others: this one or its blocklist/. Objects to what is astray."""
    root = folder
    if (folder / "blocklist").is_dir():
        root = folder / "blocklist"
        for name in PARTS:
            if (folder / name).exists():
                raise refusal(folder / name, f" would not be read, as {root} is there: move it into that")
    for path in sorted(root.iterdir()):
        if path.name in PARTS or BESIDE_LISTS.fullmatch(path.name) or is_litter(path):
            continue
        hint = suggest(path.name, PARTS)
        inside = list(path.iterdir()) if path.is_dir() else []
        if hint or any(each.suffix.lower() in LIST_SUFFIXES for each in [path, *inside]):
            raise refusal(path, f" would not be read: lists belong in {', '.join(PARTS)}{hint}")
        warn(path, f" is not read: lists belong in {', '.join(PARTS)}")
    return root


def is_litter(path: Path) -> bool:
    return bool(LITTER.fullmatch(path.name)) or (path.name.startswith(".") and path.is_dir())


def list_files(folder: Path) -> list[Path]:
    """Return the lists in one of the three folders, which need not exist."""
    if not folder.exists() and not folder.is_symlink():
        return []
    files = []
    for path in sorted(folder.iterdir()):
        if is_litter(path):
            continue
        if path.is_dir():
            if not all(map(is_litter, path.iterdir())):
                raise refusal(path, f" would not be read, as lists have no sub-folders: move its files to {folder}")
        elif path.name.startswith("."):
            raise refusal(path, " would not be read, as it is hidden: rename it without the dot, or move it away")
        else:
            files.append(path)
    for path in files:
        if BACKUP.fullmatch(path.name):
            if folder.name == "whitelist":
                raise refusal(path, " is an editor's backup, and would allow what you have since removed: delete it")
            warn(path, " looks like an editor's backup, and its entries are in force too: delete it if it is one")
    return files


def read_lines(path: Path) -> list[NumberedLine]:
    """Read a list's lines, trimmed and numbered."""
    try:
        data = read_bytes(path, MAX_TEXT_BYTES)  # a dangling link raises here
        for start, kind in NOT_TEXT.items():
            if data.startswith(start):
                raise ValueError(f"line 1 shows that it is {kind}: {AS_PLAIN_TEXT}")
        decoded = detect_and_decode(data)
    except ValueError as error:
        raise refusal(path, f": {error}") from None
    lines = decoded.text.splitlines()
    if decoded.encoding.startswith("utf-16") and ends_in_utf8(decoded.text, decoded.encoding):
        cause = "the file changes from UTF-16 to UTF-8 here, as when two are joined: save each as UTF-8 first"
        raise refusal(path, f": line {len(lines)}: {cause}")
    return [NumberedLine(number, line.strip()) for number, line in enumerate(lines, start=1)]


def ends_in_utf8(text: str, encoding: str) -> bool:
    """Say whether UTF-8 was appended to a UTF-16 file. It decodes without error, as one last line of nonsense."""
    last_line = re.split("[\r\n]", text)[-1].encode(encoding)
    return bool(re.search(rb"[^\0\n]{3}\n\Z|[a-z]{3}\r?\n|[a-z]{5}|\A[A-Za-z ]{4,}\Z", last_line))
