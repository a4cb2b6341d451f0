"""The commands."""

import io
import os
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from types import FrameType

from hpo.config.secrets import redact
from hpo.core.errors import HpoError, InputError, Interrupted
from hpo.core.formatting import printable
from hpo.host.cores import short_spin


def main() -> None:
    os.environ.update(short_spin())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup` ignores it.
            signal.signal(number, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Results are saved as YAML and CSV, which are read as UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        try:
            from hpo.cli.commands import app

            app(prog_name="hpo")
        finally:
            _flush_output()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`.
        sys.exit(1)
    except Exception as error:
        shown = _as_hpo_error(error)
        with suppress(OSError):
            print(f"error: {printable(str(shown), lines=True)}", file=sys.stderr)
        sys.exit(shown.exit_code)


def _flush_output() -> None:
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would try again as it exits.
        error.filename = "Standard output"
        raise


def _as_hpo_error(error: Exception) -> HpoError:
    if isinstance(error, HpoError):
        return error
    if isinstance(error, MemoryError):
        return InputError("hpo ran out of memory. Free some or raise the limit, and run the same command again.")
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return InputError(f"{place}{error.strerror}. Fix that, and run the same command again.")
    message = redact(f"hpo met a fault that it did not expect: {type(error).__name__}: {error}")
    with suppress(OSError), tempfile.NamedTemporaryFile("w", prefix="hpo-error-", suffix=".txt", delete=False) as file:
        file.write(redact("".join(traceback.format_exception(error))))
        message += f"\nNo finished trial or checkpoint is lost. The traceback, for a bug report, is in {file.name}"
    return HpoError(message)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted
