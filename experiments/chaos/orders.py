"""Gives a sweep orders at awkward moments, and checks afterwards that each was carried out once."""

import random
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import hpo


class Orders:
    def __init__(self, folder: Path, rng: random.Random) -> None:
        self._folder, self._rng = folder, rng
        self.added: list[float] = []
        self.stopped: list[int] = []

    def give_one(self) -> None:
        """Does not wait for a running sweep to carry it out, so that a kill can come first."""
        try:
            trials = hpo.open_sweep(self._folder).trials
        except hpo.HpoError:
            return
        unfinished = [trial.number for trial in trials if trial.state in ("running", "paused")]
        with patch("hpo.sweep.steering._PATIENCE_SECONDS", 0):
            if unfinished and self._rng.random() < 0.4:
                self.stopped.append(self._rng.choice(unfinished))
                hpo.stop(self._folder, self.stopped[-1])
            elif any(trial.params for trial in trials):
                self.added.append(10 ** self._rng.uniform(-4, -1))
                hpo.add(self._folder, {"lr": self.added[-1]})

    def faults(self) -> list[str]:
        trials = hpo.open_sweep(self._folder).trials
        done = Counter(t.params.get("lr") for t in trials if t.state == "completed" or t.number in self.stopped)
        # A running trial may reach its end before the sweep has seen the order to stop it.
        return [f"lr {lr} was added as {done[lr]} whole trials" for lr in self.added if done[lr] != 1] + [
            f"trial {n} is {trials[n].state}" for n in self.stopped if trials[n].state not in ("stopped", "completed")
        ]
