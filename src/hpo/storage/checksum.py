"""The SHA-256 that a weights file holds of itself, so that damage shows wherever the file goes. Imports no torch.

It is the digest of the whole file, with 64 zeros in the place of the digest.
"""

import hashlib
from pathlib import Path

_KEY = "hpo.sha256"
BLANK_CHECKSUM = {_KEY: "0" * 64}
"""The entry that a safetensors header needs before `with_checksum`."""


def with_checksum(content: bytes) -> bytes:
    fill_in_checksum(copy := memoryview(bytearray(content)))
    return bytes(copy)


def fill_in_checksum(content: memoryview) -> None:
    """`with_checksum` in place. Other threads run meanwhile."""
    header = content[: 8 + int.from_bytes(content[:8], "little")]
    header[:] = bytes(header).replace(_entry(BLANK_CHECKSUM[_KEY]), _entry(hashlib.sha256(content).hexdigest()), 1)


def matches_checksum(path: Path, header: dict[str, str]) -> bool:
    """True also for a file of format 1, which has no digest."""
    if _KEY not in header:
        return True
    blanked = path.read_bytes().replace(_entry(header[_KEY]), _entry(BLANK_CHECKSUM[_KEY]), 1)
    return hashlib.sha256(blanked).hexdigest() == header[_KEY]


def _entry(digest: str) -> bytes:
    return f'"{_KEY}":"{digest}"'.encode()
