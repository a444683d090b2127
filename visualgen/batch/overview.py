"""A data set at a glance: a contact sheet of some rows, and a page of them all."""

import html
import io
from pathlib import Path
from urllib.parse import quote as quote_url

import numpy as np
from PIL import Image
from PIL.ImageOps import pad

from visualgen.batch.manifest import Entry
from visualgen.errors import RequestError
from visualgen.files import write_atomically
from visualgen.media.compare import sheet
from visualgen.media.formats import CLIPS, STILLS, decode, format_of

SHEET, PAGE = "contact_sheet.png", "index.html"
SHOWN, ACROSS, CELL = 24, 2, (192, 128)
LONGEST_PROMPT = 300
LONGEST_ERROR = 4000  # a guardrail's refusal ends with what to do about it
MOMENTS = ("first", "middle", "last")
HEAD = """<!doctype html><meta charset="utf-8"><title>Data set</title>
<meta http-equiv="Content-Security-Policy" content="script-src 'none'">
<style>
body { font: 14px system-ui; display: flex; flex-wrap: wrap; gap: 16px; margin: 16px }
figure { width: 288px; margin: 0; overflow-wrap: anywhere } img, video { width: 100% } mark { padding: 0 4px }
</style>
"""


def spread(entries: list[Entry], count: int) -> list[Entry]:
    return [entries[n] for n in np.linspace(0, len(entries) - 1, min(count, len(entries))).round().astype(int)]


def moments(path: Path) -> list[np.ndarray]:
    """Three frames of one size, whatever the file's. A still fills the first alone."""
    frames = decode(path.read_bytes(), format_of(path))
    chosen = [Image.fromarray(frames[n]) for n in (0, len(frames) // 2, -1)[: len(frames)]]
    blanks = [Image.new("RGB", CELL, "white")] * (len(MOMENTS) - len(chosen))
    return [np.asarray(pad(image, CELL, Image.Resampling.LANCZOS, "white")) for image in chosen + blanks]


def contact_sheet(folder: Path, entries: list[Entry]) -> Image.Image | None:
    """Flagged rows get up to half of the places, and the others are spread over the table."""
    done = [entry for entry in entries if entry["status"] == "done"]
    clean, flagged = ([entry for entry in done if bool(entry["flags"]) == wanted] for wanted in (False, True))
    chosen = spread(flagged, max(SHOWN // 2, SHOWN - len(clean)))
    strips = {}
    for entry in sorted(chosen + spread(clean, SHOWN - len(chosen)), key=lambda entry: entry["row"]):
        try:
            strips["\n".join([f"row {entry['row']}", *(entry["flags"] or [])])] = moments(folder / entry["file"])
        except RequestError:  # the pt format takes torch
            continue
    if not strips:
        return None
    labels, each = list(strips), -(-len(strips) // ACROSS)
    parts = [
        sheet({label: strips[label] for label in labels[n : n + each]}, MOMENTS) for n in range(0, len(labels), each)
    ]
    page = Image.new("RGB", (sum(part.width + 16 for part in parts), parts[0].height), "white")
    for n, part in enumerate(parts):
        page.paste(part, (sum(left.width + 16 for left in parts[:n]) + 8, 0))
    return page


def figure(entry: Entry) -> str:
    media, notes = "", [*(entry["flags"] or []), *([entry["status"]] * (entry["status"] != "done"))]
    if entry["file"]:
        source, format = quote_url(entry["file"]), entry["file"].rpartition(".")[2]
        media = f'<a href="{source}">{html.escape(format)}</a>'
        if format in STILLS:
            media = f'<img src="{source}" loading="lazy" alt="">'
        elif format in CLIPS:  # browsers allow a page some hundreds of loaded clips
            preload = "metadata" if entry["row"] <= 100 else "none"
            media = f'<video src="{source}" preload="{preload}" controls loop muted></video>'
    marks = " ".join(f"<mark>{html.escape(note)}</mark>" for note in notes)
    prompt = (entry["prompt"] or "")[:LONGEST_PROMPT]
    error = (entry["error"] or "")[:LONGEST_ERROR]
    texts = "".join(f"<br>{html.escape(text)}" for text in (prompt, error) if text)
    return f"<figure>{media}<figcaption><b>Row {entry['row']}</b> {marks}{texts}</figcaption></figure>\n"


def write_overview(folder: Path, entries: list[Entry]) -> None:
    write_atomically(folder / PAGE, (HEAD + "".join(map(figure, entries))).encode(errors="replace"))
    if picture := contact_sheet(folder, entries):
        picture.save(buffer := io.BytesIO(), "png")
        write_atomically(folder / SHEET, buffer.getvalue())
    else:
        (folder / SHEET).unlink(missing_ok=True)
