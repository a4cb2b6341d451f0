"""Digests and seeds that are the same in every process."""

import hashlib


def digest(*parts: object) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part if isinstance(part, bytes | memoryview) else ascii(part).encode())
    return hasher.hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on `parts` alone, in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])
