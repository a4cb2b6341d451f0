"""Holds a sweep that was killed again and again against what its workers wrote down."""

import json
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import hpo
from hpo.tracking.client import QUIET


class Audit:
    def __init__(self, evidence: Path) -> None:
        self.evidence = evidence
        self._finished_by_line: list[tuple[int, dict[int, int]]] = []
        self._ended_by_line: dict[int, int] = {}
        """For each trial that has ended for good, the lines of evidence when that was first seen."""

    def entries(self) -> list[dict]:
        lines = self.evidence.read_text().split("\n")[:-1] if self.evidence.exists() else []
        return [json.loads(line) for line in lines]

    def note_stop(self, folder: Path) -> None:
        """Call after each kill. An epoch is finished once its progress.json is in place, whatever the ledger says."""
        records = (json.loads(file.read_bytes()) for file in folder.glob("trials/*/progress.json"))
        finished = {record["trial"]: len(record["progress"]["history"]) for record in records}
        self._finished_by_line.append((len(self.entries()), finished))
        with suppress(hpo.HpoError):  # The first run may have been killed before it had a ledger.
            ended = (t.number for t in hpo.open_sweep(folder).trials if t.state in ("completed", "stopped"))
            self._ended_by_line = dict.fromkeys(ended, len(self.entries())) | self._ended_by_line

    def objective_faults(self, folder: Path, value_of: Callable[[float], float]) -> dict[str, list[str]]:
        """An Optuna objective has no checkpoints, so a trial that is killed starts again, with the same values."""
        sweep, entries = hpo.open_sweep(folder), self.entries()
        drawn = {entry["trial"]: entry["lr"] for entry in entries}
        lost = [t for t in sweep.trials if t.state != "stopped" and t.value != value_of(drawn.get(t.number, 1))]
        return {
            "lost": [f"trial {trial.number} lacks the value of what it drew" for trial in lost],
            "repeated": self._trained_after_their_end(entries),
            "duplicated": _repeated_configurations(entries) + _mlflow_faults(sweep, curves=()),
        }

    def _trained_after_their_end(self, entries: list[dict]) -> list[str]:
        ends = self._ended_by_line
        late = {entry["trial"] for line, entry in enumerate(entries) if line >= ends.get(entry["trial"], line + 1)}
        return [f"trial {trial} was trained after it had ended" for trial in sorted(late)]

    def faults(self, folder: Path) -> dict[str, list[str]]:
        sweep, entries = hpo.open_sweep(folder), self.entries()
        kept = {(trial.number, result["epoch"]) for trial in sweep.trials for result in trial.history}
        trained = {(entry["trial"], entry["epoch"]) for entry in entries if entry["event"] == "trained"}
        # A trial that is stopped on request gives up its epoch in progress.
        trained -= {(trial.number, len(trial.history) + 1) for trial in sweep.trials if trial.state == "stopped"}
        return {
            "lost": [f"trial {trial} epoch {epoch} is not in the sweep" for trial, epoch in sorted(trained - kept)]
            + [f"trial {trial} epoch {epoch} was trained by no worker" for trial, epoch in sorted(kept - trained)]
            + [
                f"trial {entry['trial']} was given a damaged checkpoint"
                for entry in entries
                if entry["event"] == "damaged"
            ],
            "repeated": self._repeated(entries) + self._trained_after_their_end(entries),
            "duplicated": _repeated_configurations(entries) + _mlflow_faults(sweep),
        }

    def _repeated(self, entries: list[dict]) -> list[str]:
        faults, finished, last_worker = [], Counter[int](), {}
        stops = dict(self._finished_by_line)
        for line, entry in enumerate(entries):
            finished |= Counter(stops.get(line, {}))
            trial, epoch = entry["trial"], entry["epoch"]
            if entry["event"] == "reported":  # Only a function notes this: tune.report has taken its checkpoint.
                finished[trial] = max(finished[trial], epoch)
            if entry["event"] == "begun":
                if epoch <= finished[trial]:
                    faults.append(f"trial {trial} began epoch {epoch} after it had finished {finished[trial]}")
                # One write at most is in flight, and a worker takes another job only once its writes are done.
                finished[trial] = max(finished[trial], epoch - 2)
                earlier = last_worker.get(entry["pid"], entry)
                if earlier["trial"] != trial and earlier["event"] == "trained":
                    finished[earlier["trial"]] = max(finished[earlier["trial"]], earlier["epoch"])
            last_worker[entry["pid"]] = entry
        return faults


def _repeated_configurations(entries: list[dict]) -> list[str]:
    pairs = {(entry["lr"], entry["trial"]) for entry in entries}
    rates, trials = (Counter(column) for column in zip(*pairs, strict=True))
    return [f"lr {rate} was trained as {count} trials" for rate, count in rates.items() if count > 1] + [
        f"trial {trial} was trained with {count} configurations" for trial, count in trials.items() if count > 1
    ]


def _mlflow_faults(sweep, curves=("train_loss", "val_accuracy")) -> list[str]:
    os.environ.update(QUIET)
    from mlflow import MlflowClient

    client = MlflowClient(sweep.tracking_uri)
    runs = client.search_runs([client.get_experiment_by_name("hpo").experiment_id])
    faults = [f"run {run.info.run_name} is still RUNNING" for run in runs if run.info.status == "RUNNING"]
    if len(runs) != len(sweep.trials) + 1:
        faults.append(f"there are {len(runs)} MLflow runs for a sweep and its {len(sweep.trials)} trials")
    for trial in sweep.trials:
        run = client.get_run(trial.mlflow_run_id).data
        score = trial.value if sweep.snapshot.trials[trial.number].is_eligible else None  # A pruned trial has none.
        if trial.history and (run.params.get("lr"), run.metrics.get("score")) != (str(trial.params["lr"]), score):
            faults.append(f"MLflow has another lr or score than trial {trial.number}")
        for name in curves:
            points = sorted((point.step, point.value) for point in client.get_metric_history(trial.mlflow_run_id, name))
            if points != [(result["epoch"], result[name]) for result in trial.history]:
                faults.append(f"MLflow has other {name} points than trial {trial.number}")
    return faults
