"""Keeps a set to one config. A change is refused unless it is asked for, and is then written down."""

import threading
import time
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

from visualgen.dataset.manifest import Manifest
from visualgen.dataset.setups import Setup, setup_of
from visualgen.errors import ConfigError
from visualgen.files import write_atomically

CHANGES = "config_changes.jsonl"
ADVICE = (
    "A data set takes one config. To mix them, pass --allow_config_change (in Python, allow_config_change=True); "
    "to make every row anew, choose another folder"
)


class ConfigChange(BaseModel):
    """One line of CHANGES."""

    format: Literal[1] = 1
    time: int
    rows_done: int  # before the change
    changes: list[str]
    before: Setup
    after: Setup


class SetupKeeper:
    """Knows the set-up with which a set goes on: that of its last recorded change, or else of its newest result."""

    def __init__(self, manifest: Manifest, may_change: bool, say: Callable[[str], None]) -> None:
        self._manifest = manifest
        self._may_change = may_change
        self._say = say
        self._path = manifest.folder / CHANGES
        self._lock = threading.Lock()
        self._recorded: list[Setup] = []  # in this run
        self.current = self._read_current()

    def _read_current(self) -> Setup | None:
        entries = [*self._manifest.entries, *self._manifest.retired]  # a retired result counts again if its row is back
        receipts = [entry.receipt for entry in entries if entry.receipt]
        known = [receipt for receipt in receipts if receipt.get("runtime")]
        if not known:
            return None
        lines = self._read_changes().strip().splitlines()
        if not lines:
            return setup_of(max(known, key=lambda receipt: receipt.get("created") or 0))
        try:
            return ConfigChange.model_validate_json(lines[-1]).after
        except ValueError:
            raise ConfigError(f"the last line of {self._path} is not from visualgen batch: mend it") from None

    def _read_changes(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def check(self, setup: Setup | None, whose: str) -> None:
        """Raise ConfigError if results made in this way would not be taken."""
        if self._may_change or setup is None or self.current is None:
            return
        if differences := setup.differences(self.current):
            raise ConfigError(
                f"{whose} is not set up as {self._manifest.folder} was made: {'; '.join(differences)}. {ADVICE}"
            )

    def admit(self, setup: Setup | None, whose: str) -> None:
        """Check the set-up of a new result, and record it if it is a change. Any thread may call this."""
        with self._lock:
            self.check(setup, whose)
            if setup is None or setup in self._recorded:  # two servers that differ would take turns for ever
                return
            if self.current and (differences := setup.differences(self.current)):
                done = len(self._manifest.with_status("done"))
                change = ConfigChange(
                    time=int(time.time()), rows_done=done, changes=differences, before=self.current, after=setup
                )
                write_atomically(self._path, self._read_changes() + change.model_dump_json().encode() + b"\n")
                self._say(f"The config changes after {done} row(s), as {CHANGES} records: {'; '.join(differences)}")
                self._recorded += [self.current, setup]
            self.current = setup
