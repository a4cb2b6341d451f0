"""Verifies a file of pretrained weights against the digest that a sweep has recorded for it. Imports no torch."""

from pathlib import Path

from hpo.storage.files import sha256_of


def has_digest(file: Path, digest: str) -> bool:
    """Whether `digest` is the file's SHA-256, or the Xet hash that names it in the hub's cache.

    Sweeps of format 2 may have recorded either, in their ledger and in every weights file.
    """
    if sha256_of(file) == digest:
        return True
    import hf_xet

    return file.is_file() and hf_xet.hash_files([str(file)])[0].hash == digest
