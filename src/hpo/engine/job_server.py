"""Runs hpo's own commands on a cluster's head, through the Ray Jobs API."""

import asyncio
import logging
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from hpo.config.secrets import redact
from hpo.core.errors import HpoError, InputError, missing_extra
from hpo.host.environment import environment

_DEFAULT_OUTPUT = '"${HPO_OUTPUT:-$HOME/hpo-sweeps}"'
"""For the head's shell. A relative folder would lie in Ray's cache of uploads, and be lost with it."""
_COMMAND_NOT_FOUND = 127
_WRONG_PLACE = "Check that this is the dashboard's address, usually on port 8265."
_CUT_OFF = "While the head is up, the job goes on. Run the same command again to follow it, or to continue it."


class JobServer:
    def __init__(self, address: str, output: Path | None) -> None:
        if not address.startswith(("http://", "https://")):
            raise InputError(f"--address {redact(address)}: give the URL of Ray's dashboard, like http://HOST:8265.")
        if output is not None and not PurePosixPath(output).is_absolute():
            raise InputError(f"--output {output}: this is a folder on the head, so give its absolute path.")
        if find_spec("aiohttp_cors") is None:
            raise missing_extra("Reaching a cluster", "cluster")
        from ray.job_submission import JobSubmissionClient

        for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self.address = redact(address)
        self._output = _DEFAULT_OUTPUT if output is None else shlex.quote(str(output))
        # Ray prefers its variables to the address that it is given.
        with self._translating_errors(_WRONG_PLACE), environment({"RAY_API_SERVER_ADDRESS": address}):
            self._client = JobSubmissionClient(address)

    def start(
        self,
        arguments: Sequence[str],
        *,
        files: Path | None = None,
        variables: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Starts `hpo ARGUMENTS` in a copy of `files`, and returns the job's id."""
        command, *rest = arguments
        # Stopping a job would otherwise leave it 3 s to record its trials as paused.
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": "30", **(variables or {})}
        with self._translating_errors("Run the same command again."):
            return self._client.submit_job(
                entrypoint=f"exec python -m hpo {command} --output {self._output} {shlex.join(rest)}",
                runtime_env={"env_vars": variables, **({"working_dir": str(files)} if files else {})},
                metadata=dict(labels or {}),
            )

    def unfinished(self) -> dict[str, dict[str, str]]:
        """The labels of each job that has not ended, by its id."""
        with self._translating_errors("Run the same command again."):
            jobs = self._client.list_jobs()
        return {j.submission_id: j.metadata or {} for j in jobs if j.submission_id and not j.status.is_terminal()}

    def follow(self, job: str, write: Callable[[str], object]) -> int:
        """Passes on the command's output until it ends, and returns its exit code."""

        async def tail(preamble_end: str) -> None:
            preamble: str | None = ""
            async for text in self._client.tail_job_logs(job):
                if preamble is not None:
                    _, began, text = (preamble := preamble + text).partition(preamble_end)
                    preamble = None if began else preamble
                write(text)

        with self._translating_errors():
            asyncio.run(tail(f"{job}: {self._client.get_job_info(job).entrypoint}\n"))
        return self._exit_code(job)

    def ask(self, arguments: Sequence[str]) -> tuple[int, str]:
        """Runs a short command, and returns its exit code and output. It leaves no job behind."""
        code = self._exit_code(job := self.start(arguments))
        with self._translating_errors():
            entrypoint, log = self._client.get_job_info(job).entrypoint, self._client.get_job_logs(job)
            self._client.delete_job(job)
        return code, log.partition(f"{job}: {entrypoint}\n")[2]

    def _exit_code(self, job: str) -> int:
        with self._translating_errors():
            while not (info := self._client.get_job_info(job)).status.is_terminal():
                time.sleep(0.2)
        if info.status == "STOPPED":
            return 130
        if info.driver_exit_code == _COMMAND_NOT_FOUND or "No module named hpo" in (info.message or ""):
            raise InputError(
                "The head cannot run `python -m hpo`. Install hpo on every node, and start Ray from there."
            )
        if info.driver_exit_code is None or info.driver_exit_code < 0:
            reason = (info.message or "").partition("\n")[0]
            raise HpoError(f"The job {job} was lost: {reason}\nRun the same command again to continue.")
        return info.driver_exit_code

    @contextmanager
    def _translating_errors(self, advice: str = _CUT_OFF) -> Iterator[None]:
        from aiohttp import ClientError
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"The token for Ray at {self.address} is missing or wrong. Set RAY_AUTH_TOKEN to the cluster's, or "
                "RAY_AUTH_MODE=disabled for a cluster that has none."
            ) from None
        except (OSError, RuntimeError, ValueError, ClientError) as error:
            cause = redact(str(error)).rstrip(".")[:300]
            raise InputError(f"Ray at {self.address} does not answer as expected: {cause}. {advice}") from None
