"""`--shard I/N`: one part of a table, for one task of a job array."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from visualgen.dataset.entries import ManifestEntry
from visualgen.dataset.row import BatchRow
from visualgen.errors import RequestError, quote


class Shard(NamedTuple):
    part: int  # from 0
    parts: int

    def holds(self, row: BatchRow) -> bool:
        """Say whether a row is this shard's. That goes by its key, so an edit to the table moves no other row."""
        number = int(row.key, 16) if row.key else row.number
        return number % self.parts == self.part


def parse_shard(text: str) -> Shard:
    """Read `I/N`. N/N is 0/N, so that an array may count from 0 or from 1."""
    found = re.fullmatch(r"\s*(?P<part>[0-9]{1,6})\s*/\s*(?P<parts>[1-9][0-9]{0,5})\s*", str(text))
    if not found or int(found["part"]) > int(found["parts"]):
        raise RequestError(f"shard must be I/N, such as 0/4, with I at most N (got {quote(text)})")
    parts = int(found["parts"])
    return Shard(int(found["part"]) % parts, parts)


def describe_shard(shard: tuple[int, int] | None) -> str:
    return "a whole table" if shard is None else "shard {}/{}".format(*shard)


def check_same_shard(shard: Shard | None, entries: Sequence[ManifestEntry], folder: Path) -> None:
    """Refuse to make one shard in the folder of another, whose results would all be retired."""
    for entry in entries:
        if entry.status == "done" and entry.shard != shard:
            raise RequestError(
                f"{folder} holds {describe_shard(entry.shard)}, and this run is {describe_shard(shard)}: "
                "give each shard a folder of its own, and export them together"
            )
