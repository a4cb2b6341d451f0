"""The errors that users see, each with its exit code."""

from collections.abc import Iterable
from difflib import get_close_matches


class HpoError(Exception):
    """The base of every error that hpo raises for bad input or for a sweep with no result.

    The command shows its message without a traceback, and exits with its `exit_code`.

    Example:
        >>> try:
        ...     hpo.run("sweep.yaml")
        ... except hpo.HpoError as error:
        ...     print(error)
    """

    exit_code = 1

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [f"HpoError: {self}"]


class InputError(HpoError, ValueError):
    """Bad input or unusable resources."""

    exit_code = 2


class StorageError(InputError):
    """The sweep folder cannot take a write, most often because the disk is full."""

    @classmethod
    def at(cls, path: object, cause: object) -> "StorageError":
        return cls(
            f"{path} cannot be written: {cause}. Every finished trial and checkpoint is safe. "
            "Free some disk space or fix the cause, then run the same command again."
        )


class DeviceError(InputError):
    """A worker cannot train on the device that it was given."""


class NoResultError(HpoError):
    """The sweep has no winner, or the winner's weights are gone."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the sweep, which can be continued."""

    def _render_traceback_(self) -> list[str]:
        return ["Interrupted. No finished trial or checkpoint is lost. To continue, run this cell again."]


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    options = sorted(known)
    if nearest := get_close_matches(str(word).lower().replace("-", "_"), options, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(options)}."


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(f"{purpose} needs the '{extra}' extra. In the checkout, run: pip install '.[{extra}]'")
