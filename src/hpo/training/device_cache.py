"""Keeps tensors on a GPU from one job to the next."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class DeviceCache:
    """Holds up to `room_bytes`, and drops what was used longest ago."""

    def __init__(self, room_bytes: float) -> None:
        self._room_bytes = room_bytes
        self._entries: dict[str, tuple[int, Any]] = {}

    def get(self, key: str, size_bytes: int, create: Callable[[], T]) -> T | None:
        """What `create` returned for this key, now or earlier. None if it is too large to keep."""
        if size_bytes > self._room_bytes:
            return None
        entry = self._entries.pop(key, None)
        while size_bytes + sum(size for size, _ in self._entries.values()) > self._room_bytes:
            del self._entries[next(iter(self._entries))]
        value: T = entry[1] if entry else create()
        self._entries[key] = size_bytes, value
        return value
