"""Search and store under random results, failures and restarts. The workers are played by hypothesis."""

import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hpo.core.errors import NoResultError
from hpo.core.job import JobResult, JobStatus, Progress
from hpo.core.trial import Evaluation, SavedFile, TrialState
from hpo.storage.ledger import Ledger
from hpo.sweep.controller import Controller
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.invented import invented_result
from tests.support.sweeps import Notes, small_sweep

WORKERS, MAX_PAUSED, KEEP = 3, 2, 2
TEST = Evaluation({"accuracy": 0.5}, 10, {"mistakes": []})


@cache
def plan_for(trials, sampler, confirm):
    sweep = small_sweep(
        {"epochs": [2, 4, 9]},
        budget={"trials": trials},
        search={
            "max_paused": MAX_PAUSED,
            "sampler": sampler,
            "early_stopping": "auto" if sampler == "auto" else "asha",
        },
        keep_checkpoints=KEEP,
        confirm={"top": 2, "seeds": 1} if confirm else None,
    )
    return make_plan(*read_sweep(sweep, ()), Notes())


class Sweeping(RuleBasedStateMachine):
    @initialize(trials=st.integers(1, 9), sampler=st.sampled_from(["auto", "random"]), confirm=st.booleans())
    def begin(self, trials, sampler, confirm):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder, self.choices = Path(self.scratch.name), (trials, sampler, confirm)
        self.finished = {}
        """What the workers have saved, by trial."""
        self.superseded = []
        self.restart(cleanly=False, more_trials=0)

    @rule(cleanly=st.booleans(), more_trials=st.sampled_from([0, 0, 0, 2]))
    def restart(self, cleanly, more_trials):
        if cleanly:
            self.controller.suspend()
        self.choices = (self.choices[0] + more_trials, *self.choices[1:])
        plan, self.jobs = plan_for(*self.choices), []
        self.controller = Controller(Ledger(self.folder), plan, Notes(), stopwatch=lambda: 0.0)
        self.controller.has_work()
        self.hand_out()

    def hand_out(self):
        while len(self.jobs) < WORKERS and (job := self.controller.next_job(WORKERS)):
            assert job.history == self.finished.get(job.trial, ()), "a finished epoch was lost or is trained again"
            assert job.trial not in [other.trial for other in self.jobs]
            self.jobs.append(job)

    @precondition(lambda self: self.jobs)
    @rule(pick=st.integers(0, 5), score=st.sampled_from([0.1, 0.5, 0.5, 0.7, 0.9]), epochs=st.integers(1, 9))
    def work(self, pick, score, epochs):
        job = self.jobs[pick % len(self.jobs)]
        for _ in range(epochs):
            history = self.finished.get(job.trial, ())
            if job.until_epoch in (None, len(history)):
                return self.end(job, JobResult(JobStatus.DONE, test=None if job.until_epoch else TEST))
            epoch, checkpoints = len(history) + 1, self.controller.ledger.checkpoints
            is_best = all(score > earlier.metrics["val_accuracy"] for earlier in history)
            files = {kind: SavedFile(f"{kind}-{epoch:04d}.safetensors") for kind in ("state", "weights")[: 1 + is_best]}
            for file in files.values():
                checkpoints.stage(job.trial, job.attempt, file.name, safetensors.numpy.save({"w": np.zeros(1)}))
            progress = Progress((*history, replace(invented_result(epoch, score), **files)))
            self.finished[job.trial] = checkpoints.commit(job.trial, job.attempt, progress)
        return None

    @precondition(lambda self: self.jobs)
    @rule(pick=st.integers(0, 5), status=st.sampled_from(["worker_died", "diverged", "out_of_memory", "failed"]))
    def fail(self, pick, status):
        job = self.jobs[pick % len(self.jobs)]
        self.end(job, JobResult(JobStatus(status), "trouble"))
        self.superseded.append(job)

    @precondition(lambda self: self.superseded)
    @rule()
    def hear_from_a_superseded_attempt(self):
        before = list(self.controller.ledger.trials)
        self.controller.job_ended(self.superseded.pop(), JobResult(JobStatus.FAILED, "late"))
        assert self.controller.ledger.trials == before

    @rule()
    def poll(self):
        self.controller.poll()

    def end(self, job, outcome):
        self.jobs.remove(job)
        self.controller.job_ended(job, outcome)
        self.hand_out()

    @invariant()
    def the_ledger_is_sound(self):
        trials = Ledger(self.folder).trials
        searched = [json.dumps(trial.config) for trial in trials if trial.replica_of is None]
        assert trials == self.controller.ledger.trials
        assert len(set(searched)) == len(searched) <= self.choices[0]
        assert {t.number for t in trials if t.state is TrialState.RUNNING} == {
            j.trial for j in self.jobs if j.until_epoch
        }

    def teardown(self):
        if not hasattr(self, "scratch"):
            return
        with self.scratch:
            self.restart(cleanly=False, more_trials=0)
            while self.jobs:
                self.work(0, 0.6, 10)
            self.check_the_end()

    def check_the_end(self):
        ledger = self.controller.ledger
        try:
            self.controller.finish()
        except NoResultError:
            assert all(trial.state is not TrialState.COMPLETED for trial in ledger.trials)
        else:
            winner = ledger.sweep.rank(ledger.trials).winner
            assert (winner.epochs_done, winner.test) == (winner.epochs, TEST)
            assert ledger.checkpoints.best_weights(winner)
        assert sum(trial.replica_of is None for trial in ledger.trials) == self.choices[0]
        assert {trial.number: trial.history for trial in ledger.trials if trial.history} == self.finished
        assert len({file.parent for file in self.folder.glob("trials/*/state-*")}) <= MAX_PAUSED
        assert len({file.parent for file in self.folder.glob("trials/*/weights-*")}) <= MAX_PAUSED + KEEP + 2


TestSweeping = Sweeping.TestCase
TestSweeping.settings = settings(
    max_examples=20, stateful_step_count=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
