"""One call of a user's function: turns its `tune.report` calls into results and checkpoints."""

import inspect
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

from hpo.config.secrets import redact
from hpo.core.errors import StorageError
from hpo.core.formatting import abridged
from hpo.core.job import CheckpointIO, Heartbeat, Job, JobResult, JobStatus, Phase, Progress
from hpo.core.trial import Result, SavedFile, Timings, full_length
from hpo.function.reports import LONGEST_ERROR, BadMetricsError, NotFiniteError, ProgramError, flatten, read_metrics
from hpo.host.memory import is_out_of_memory

_SEND_EVERY_SECONDS = 0.2
"""Reports without a checkpoint are sent to the driver together when they come faster than this."""
_OWN_ERRORS: dict[type, JobStatus] = {
    BadMetricsError: JobStatus.BAD_METRICS,
    NotFiniteError: JobStatus.DIVERGED,
    ProgramError: JobStatus.FAILED,
    StorageError: JobStatus.NOT_SAVED,
}
_HPO_FOLDER = str(Path(__file__).parents[1])


class _JobEnded(SystemExit):
    """Raised out of `tune.report` to end the function. Tune ends one with a SystemExit too."""


class FunctionCall:
    """One call of the function, which lasts until the function returns or a report ends the job."""

    _reports_are_intermediate = False

    def __init__(
        self, job: Job, checkpoints: CheckpointIO, should_continue: Callable[[], bool], name: str, scratch: Path
    ) -> None:
        self._job, self._checkpoints, self._should_continue = job, checkpoints, should_continue
        self._name, self._scratch = name, scratch
        self._history = list(job.history)
        self._sent, self._sent_at = len(job.history), 0.0
        """How many of the results are stored, and when they were last sent."""
        self._can_resume = False
        """Whether the function asked for a checkpoint before its first report. If not, it would start over."""
        self.has_read_epochs = False
        """If so, `epochs` is the function's own setting, and it may report any number of times in an epoch."""
        self.sets_own_length = self.epochs_done > full_length(job.config)
        self._since = time.perf_counter()
        self._result: JobResult | None = None
        """Set once a report has ended the job. Whatever the function does after that is ignored."""
        self._lock = threading.Lock()
        """Guards all of the above, since a function may report from several threads."""

    @property
    def epochs_done(self) -> int:
        return len(self._history) + (int(self._job.parent.epoch) if self._job.parent else 0)

    def run(self, function: Callable[[], Any]) -> JobResult:
        """`function` is the user's, with its argument bound."""
        try:
            try:
                self._call(function)
            except (Exception, SystemExit) as error:
                with self._lock:
                    self._result = self._result or _failure(error)
                if _breaks_the_device(error):
                    raise
            if self._has_unsent():  # The job has its result, so no thread adds to the history now.
                self._send()
        except StorageError as error:
            return JobResult(JobStatus.NOT_SAVED, str(error))
        assert self._result is not None
        return self._result

    def get_checkpoint(self) -> Path | None:
        """Serves `tune.get_checkpoint`: the latest checkpoint that the trial can resume from."""
        with self._lock:
            self._can_resume |= len(self._history) == len(self._job.history)
            inherited = self._job.parent.checkpoint if self._job.parent else None
            latest = next((result.state.name for result in reversed(self._history) if result.state), inherited)
            if latest is None:
                return None
            if not (folder := self._scratch / latest).exists():
                self._checkpoints.download(latest, folder)
            return folder

    def report(self, reported: Any, checkpoint: Path | None) -> None:
        """Serves `tune.report`. A checkpoint is durable in the sweep's folder by the time that this returns."""
        with self._lock:
            self._report(reported, checkpoint)

    def _report(self, reported: Any, checkpoint: Path | None) -> None:
        if self._result is not None:
            raise _JobEnded
        try:
            if self._has_all_reports() and not self._goes_beyond_epochs(reported, checkpoint):
                return
            result = self._record(reported, checkpoint)
        except (BadMetricsError, NotFiniteError, StorageError) as error:
            self._end(_failure(error))  # Not raised as itself, since the function might catch it and carry on.
        self._checkpoints.heartbeat(lambda: Heartbeat(Phase.TRAINING, result.epoch))
        if self._ends_job(result):
            self._end(JobResult(JobStatus.DONE))
        self._since = time.perf_counter()

    def _goes_beyond_epochs(self, reported: Any, checkpoint: Path | None) -> bool:
        """Handles the report that follows the last of `epochs`. Returns whether it is a further result."""
        is_adopted = self._adopt_final_checkpoint(reported, checkpoint)
        if not self.has_read_epochs:
            warning = (
                f"The trials of {self._name} are ended after `epochs` reports. To let them run until it returns, "
                'remove `epochs`, or have it look up config["epochs"] in the very config that it is given.'
            )
            self._end(JobResult(JobStatus.DONE, warning=None if is_adopted else warning))
        has_metric = isinstance(reported, Mapping) and self._job.objectives[0].name in dict(flatten(reported))
        if has_metric and not is_adopted:
            self.sets_own_length, self._sent_at = True, 0.0
        return self.sets_own_length

    def _ends_job(self, result: Result) -> bool:
        job, now = self._job.under(self._checkpoints.budget_seconds()), time.time()
        if result.metrics.get("done") is True:
            return True
        if self._has_all_reports():
            return False  # The function runs on, so that any code after its loop is run too.
        # It ends now if another epoch as long as this one would not fit the time budget.
        if job.deadline is not None and now + result.seconds >= job.deadline.at:
            return True
        assert job.until_epoch is not None
        was_to_finish = self.has_read_epochs and job.until_epoch == full_length(job.config)
        is_due = result.epoch >= job.until_epoch and not was_to_finish
        if result.state:
            has_had_its_time = job.until_seconds and sum(each.seconds for each in self._history) >= job.until_seconds
            return is_due or bool(has_had_its_time) or (job.pause_at is not None and now >= job.pause_at)
        return is_due and result.epoch in job.rungs and not self._should_continue()

    def _call(self, function: Callable[[], Any]) -> None:
        output = function()
        if inspect.isgenerator(output):
            for yielded in output:
                if not _is_empty(yielded):
                    self.report(self._as_report(yielded), None)
            output = None
        with self._lock:
            self._finish(output)

    def _finish(self, output: Any) -> None:
        """Ends the job of a function that has returned `output`."""
        if not _is_empty(output) and self._result is None and not self._has_all_reports():
            final = output if self._history else self._as_report(output)
            has_metric = isinstance(final, Mapping) and self._job.objectives[0].name in dict(flatten(final))
            # After earlier reports, a function may well return something else, such as its model or an exit code.
            if has_metric or not self._history:
                self._record(final, None, done=True)
                self._result = JobResult(JobStatus.DONE)
        if self._result is None:
            if not self._history:
                name = self._job.objectives[0].name
                raise BadMetricsError(
                    f"{self._name} ended without reporting the metric '{name}'. "
                    f"Call tune.report({{{name!r}: value}}), or return such a dict."
                )
            self._send(done=True)
            self._result = JobResult(JobStatus.DONE)

    def _has_all_reports(self) -> bool:
        return not self.sets_own_length and self.epochs_done >= full_length(self._job.config)

    def _adopt_final_checkpoint(self, reported: Any, checkpoint: Path | None) -> bool:
        """Keeps a checkpoint that is saved after the loop, as XGBoost's callback does, unless it has another score."""
        last, name = self._history[-1], self._job.objectives[0].name
        score = dict(flatten(reported)).get(name, last.metrics[name]) if isinstance(reported, Mapping) else None
        saved = SavedFile(f"checkpoint-{len(self._history) + 1:04d}")
        if (
            checkpoint
            and not last.weights
            and score == last.metrics[name]
            and self._checkpoints.upload(checkpoint, saved.name)
        ):
            self._history[-1] = replace(last, weights=saved)
            self._send(done=True)
            return True
        return False

    def _as_report(self, output: Any) -> Any:
        """A bare number that the function yields, or returns in place of any report, is the sweep's metric."""
        return {self._job.objectives[0].name: output} if isinstance(output, Real) else output

    def _record(self, reported: Any, checkpoint: Path | None, *, done: bool = False) -> Result:
        job, epoch = self._job, self.epochs_done + 1
        if (job.history or job.parent) and not self._can_resume:
            raise RuntimeError(f"{self._name} was to resume from a checkpoint, but did not call tune.get_checkpoint().")
        try:
            metrics = read_metrics(reported, job.objectives, self._name)
        except NotFiniteError as error:
            raise NotFiniteError(f"{error} in report {epoch}.") from None
        result = Result(epoch, metrics, time.perf_counter() - self._since, time.time())
        result = replace(result, intermediate=self._reports_are_intermediate and not done)
        if checkpoint is not None:
            saved = SavedFile(f"checkpoint-{len(self._history) + 1:04d}")
            with_weights = replace(result, weights=saved, state=saved if self._can_resume else None)
            is_wanted = self._can_resume or job.objectives[0].best_weights([*self._history, with_weights]) is saved
            if not checkpoint.is_dir():
                raise FileNotFoundError(f"The reported checkpoint {checkpoint} is not a folder.")
            if is_wanted and self._checkpoints.upload(checkpoint, saved.name):
                result = with_weights
        self._history.append(result)
        done = done or metrics.get("done") is True
        if done or result.weights or epoch in job.rungs or time.monotonic() - self._sent_at >= _SEND_EVERY_SECONDS:
            self._send(done=done)
        return result

    def _has_unsent(self) -> bool:
        return len(self._history) > self._sent

    def _progress(self, *, done: bool) -> Progress:
        timings = Timings(step=self._history[-1].seconds if self._history else 0)  # It can stop only at a report.
        return Progress(tuple(self._history), done=done, timings=timings, sets_own_length=self.sets_own_length)

    def _send(self, *, done: bool = False) -> None:
        self._checkpoints.begin_saving(self._progress(done=done), {})
        self._history = list(self._checkpoints.finish_saving())
        self._sent, self._sent_at = len(self._history), time.monotonic()

    def _end(self, result: JobResult) -> NoReturn:
        self._result = result
        raise _JobEnded


def _is_empty(output: Any) -> bool:
    """Tune passes over these."""
    return output is None or (isinstance(output, Mapping) and not output)


def _failure(error: BaseException) -> JobResult:
    if type(error) in _OWN_ERRORS:
        return JobResult(_OWN_ERRORS[type(error)], str(error))
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if not frame.filename.startswith(_HPO_FOLDER + os.sep)]
    text = redact(abridged("".join(described.format()), LONGEST_ERROR))
    if isinstance(error, FileNotFoundError) and Path(os.environ.get("TUNE_ORIG_WORKING_DIR", Path.cwd())) != Path.cwd():
        hint = "Each trial works in a folder of its own, as in Tune, so give input files by absolute paths."
        text = text.replace("\n", f"\n({hint})\n", 1) if "directory: '/" not in text else text
    return JobResult(JobStatus.OUT_OF_MEMORY if is_out_of_memory(error) else JobStatus.FAILED, text)


def _breaks_the_device(error: BaseException) -> bool:
    """After torch's AcceleratorError the GPU is unusable for the rest of the process, so the worker is replaced."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(error, torch.AcceleratorError)
