"""Finds out why a worker process ended in the middle of a job. Ray knows only that it is gone."""

import faulthandler
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpo.core.job import Job, JobResult, JobStatus

_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
"""By the start of faulthandler's words for them."""
_SHOWN_FRAMES = 8


@contextmanager
def recording_crashes(scratch: Path, job: Job) -> Iterator[None]:
    """In a worker: has a fatal signal write its name and the Python stack into the driver's scratch folder."""
    if not scratch.is_dir():  # On another node, they go to the worker's output, which Ray forwards to the log.
        yield
        return
    with (path := _record(scratch, job)).open("wb") as file:
        faulthandler.enable(file, all_threads=False)
        try:
            yield
        finally:
            faulthandler.disable()
            path.unlink(missing_ok=True)


def explain_death(scratch: Path, job: Job, ray_error: str, *, system_killed_a_process: bool) -> JobResult:
    """`ray_error` is what Tune recorded. The last line of the result's error names the cause."""
    is_local = (path := _record(scratch, job)).exists()
    record = path.read_text(errors="replace") if is_local else ""
    for words, number in _SIGNALS.items():
        if f"Fatal Python error: {words}" in record:
            frames = re.findall(r'^  File ".*', record, re.MULTILINE)[:_SHOWN_FRAMES]
            cause = f"The worker crashed with {number.name} ({signal.strsignal(number)})."
            return JobResult(JobStatus.CRASHED, "\n".join(["Stack (most recent call last):", *reversed(frames), cause]))
    if "running low on memory" in ray_error or (is_local and system_killed_a_process):
        advice = "Lower batch_size, the model's size or resources.max_concurrent."
        return JobResult(
            JobStatus.KILLED_FOR_MEMORY, f"The machine ran out of memory, and the worker was killed. {advice}"
        )
    if "Traceback (most recent call last)" in ray_error or "ray::" in ray_error:
        return JobResult(JobStatus.WORKER_DIED, without_colours(ray_error).strip())
    causes = "It was killed, as by SIGKILL, or it called os._exit" if is_local else "It crashed, or lost its node"
    return JobResult(JobStatus.WORKER_DIED, f"The worker ended with no exception. {causes}. ray.log has its output.")


def without_colours(ray_error: str) -> str:
    return re.sub(r"\x1b\[\d+m", "", ray_error)


def _record(scratch: Path, job: Job) -> Path:
    return scratch / f"crash-{job.trial}-{job.attempt}"
