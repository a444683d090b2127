"""Keeps the latest results in memory, so that receipts and image URLs can be fetched after the reply."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Drops the oldest entries once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._entries: dict[str, tuple[T, int]] = {}
        self._room = capacity

    def add(self, key: str, value: T, size: int) -> None:
        self._room -= size
        while self._room < 0 and self._entries:
            self._room += self._entries.pop(next(iter(self._entries)))[1]
        self._entries[key] = (value, size)

    def get(self, key: str) -> T | None:
        return self._entries[key][0] if key in self._entries else None
