"""Keeps the files that show a set in step with its entries."""

from collections.abc import Sequence
from pathlib import Path

from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.review.contact_sheet import write_contact_sheet
from visualgen.dataset.review.page import render_page
from visualgen.dataset.review.previews import update_previews
from visualgen.dataset.stored import PAGE
from visualgen.files import write_atomically


def write_overview(folder: Path, entries: Sequence[ManifestEntry]) -> None:
    """Write a page of all the rows, the previews that it needs, and a contact sheet of some rows."""
    try:
        update_previews(folder, entries)
    finally:  # many new previews take a while, and whoever stops that still gets a true page
        write_atomically(folder / PAGE, render_page(folder, entries))
    write_contact_sheet(folder, entries)
