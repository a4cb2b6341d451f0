"""Tables and summaries for the terminal."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hpo.core.formatting import (
    abridged,
    duration,
    printable,
    show,
    show_config,
    show_epochs,
    show_objective,
    show_score,
)
from hpo.core.intervals import headline_metrics, one_class_score, score_intervals
from hpo.core.ranking import Ranking
from hpo.core.task import VISION
from hpo.core.trial import BROKEN, Evaluation, Trial, TrialState
from hpo.display.output import echo
from hpo.results.sweep import Best, Sweep
from hpo.storage.folder import REPORT, output_folder
from hpo.storage.records import OrderKind

_STATUS_ROWS = 50
_SUMMARY_ROWS = 5
_WIDEST_LEADERBOARD = 130
"""A pipe has no width of its own, and `status --csv` has every column."""
_STYLES = {
    TrialState.RUNNING: "cyan",
    TrialState.PAUSED: "dim",
    TrialState.STOPPED: "dim",
    **dict.fromkeys(BROKEN, "red"),
}


class _EscapingConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text, lines=True), **options)


def console(file: IO[str] | None = None) -> Console:
    """Users' names are shown as they are, never read as markup. A pipe gets lines of any length."""
    terminal = _EscapingConsole(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)
    if not terminal.is_terminal:
        terminal.width = 1000
    return terminal


def table(*headers: str, text: Sequence[str] = ()) -> Table:
    """Columns are aligned as numbers, but for those in `text`."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1), collapse_padding=True)
    for header in headers:
        made.add_column(header, justify="left" if header in text else "right", no_wrap=True)
    return made


def leaderboard(ranking: Ranking, trials: Sequence[Trial], varied: Sequence[str], width: int) -> Table:
    """A row for each of `trials`, with as many of the varied parameters as fit in `width`."""
    headers = ["trial", "state", ranking.metric.name, "epoch"]
    cells = [
        [f"{'* ' * (trial is ranking.winner)}{trial.number}" for trial in trials],
        [_state(trial) for trial in trials],
        [show_score(ranking.metric.score(trial)) for trial in trials],
        [show_epochs(trial.epochs_done, trial.epochs) for trial in trials],
    ]
    if ranking.metric.name == "val_loss" and any(accuracies := [_val_accuracy(ranking, trial) for trial in trials]):
        headers.insert(3, "val_accuracy")
        cells.insert(3, accuracies)
    if any(ranking.metric.ranked_score(trial) != ranking.metric.score(trial) for trial in trials):
        headers.insert(2, "ranked as")
        cells.insert(2, [show_score(ranking.metric.ranked_score(trial)) for trial in trials])
    sizes = [trial.measurements.get("num_parameters") for trial in trials]
    if any(sizes):
        headers.append("size")
        cells.append([show_objective("num_parameters", size) for size in sizes])
    for name in (objective.name for objective in ranking.objectives[1:]):
        if not (name == "num_parameters" and any(sizes)):
            headers.append(name)
            cells.append([show_objective(name, ranking.values(trial)[name]) for trial in trials])
    for name in varied:
        values = [printable(show(trial.params[name])) if name in trial.params else "" for trial in trials]
        needed = sum(2 + max(map(len, [h, *c])) for h, c in zip([*headers, name], [*cells, values], strict=True))
        if any(values) and needed <= min(width, _WIDEST_LEADERBOARD):
            headers, cells = [*headers, name], [*cells, values]
    board = table(*headers, text=["state"])
    for trial, *row in zip(trials, *cells, strict=True):
        board.add_row(*row, style="bold green" if trial is ranking.winner else _STYLES.get(trial.state))
    return board


def print_rows(rows: list[dict[str, Any]]) -> None:
    all_sweeps = table(*rows[0], text=["name", "state", "metric"])
    for row in rows:
        all_sweeps.add_row(
            *(show_score(v) if isinstance(v, float) else "" if v is None else str(v) for v in row.values())
        )
    console().print(all_sweeps)


def print_sweep(sweep: Sweep, rows: int = _STATUS_ROWS) -> None:
    out, record, board = console(), sweep.snapshot.record, sweep.snapshot.ranking.leaderboard
    limit = record.settings.trial_limit
    of_budget = f" of {limit}" if limit and limit > len(board) else ""
    out.print(
        f"{sweep.name}: {sweep.state}, {len(board)}{of_budget} trials in {duration(record.seconds)}\n", style="bold"
    )
    out.print(leaderboard(sweep.snapshot.ranking, board[:rows], record.varied, out.width))
    if len(board) > rows:
        out.print(f"and {len(board) - rows} more", style="dim")
    if front := sweep.snapshot.ranking.front:
        out.print(f"\nPareto front of {' and '.join(sweep.objectives)}\n", style="bold")
        out.print(leaderboard(sweep.snapshot.ranking, front, record.varied, out.width))
    if sweep.best:
        out.print("", *_about(sweep.best, sweep), sep="\n", soft_wrap=True)
    out.print("", f"{'Budget':11} {sweep.snapshot.budget}", sep="\n" * (not sweep.best))
    for order in (order for order in sweep.snapshot.waiting_orders if order.kind is OrderKind.ADD_TRIAL):
        out.print(f"{'Queued':11} {show_config(order.params)}", soft_wrap=True)
    if record.error:
        detail = abridged(str(sweep.snapshot.trials[record.failing[-1]].error)) if record.failing else None
        out.print("", *dict.fromkeys(filter(None, [detail, record.error])), sep="\n", soft_wrap=True)


def print_summary(sweep: Sweep) -> None:
    print_sweep(sweep, _SUMMARY_ROWS)
    folder, home = shlex.quote(_short(sweep.folder)), sweep.folder.parent
    has_images, commands = sweep.snapshot.record.task.kind == VISION, {}
    if sweep.best and sweep.best.checkpoint:
        purpose = "write the winner as a model folder" if has_images else "copy the winner's checkpoint"
        commands[f"hpo export {folder} model/"] = purpose
        if len(sweep.front) > 1:
            commands[f"hpo export {folder} model/ --trial {sweep.front[-1].number}"] = "or another trial of the front"
    commands[f"hpo status {folder}"] = "list the trials"
    if sweep.snapshot.record.settings.tracking.uri is None:
        where = "" if home == output_folder() else f" --output {shlex.quote(_short(home))}"
        commands[f"hpo ui{where}"] = "compare them in MLflow"
    width = max(map(len, commands))
    echo("", "Next:", *(f"  {command:{width}}  # {purpose}" for command, purpose in commands.items()))


def _about(best: Best, sweep: Sweep) -> list[str]:
    title = "Leader" if best.provisional or sweep.state != "finished" else "Winner"
    lines = {
        title: f"trial {best.number}{', provisional: not yet trained in full' * best.provisional}",
        "Parameters": show_config(best.params),
        "Validation"
        if sweep.snapshot.record.task.kind == VISION and not sweep.snapshot.record.settings.refit
        else "Score": f"{sweep.metric} {show_score(best.value)}",
    }
    result = sweep.snapshot.record.metric.best_result(sweep.snapshot.trials[best.number].history)
    if "Validation" in lines and result and "val_images" in result.metrics:
        lines["Validation"] += f", on a sample of {result.metrics['val_images']:,} images"
    if (target := sweep.snapshot.record.settings.budget.target) is not None:
        loss = sweep.snapshot.record.metric.loss
        lines["Target"] = f"{target:g}, {'reached' if loss(best.value) <= loss(target) else 'not reached'}"
    if test := sweep.snapshot.trials[best.number].test:
        lines["Test"] = _describe_test(test, sweep.metric)
        if sweep.snapshot.record.task.details.get("test_was_cut"):
            lines["Test split"] = "was cut from the training images. Images from another source may score lower."
        if calibration := test.details.get("calibration"):
            lines["Calibration"] = (
                f"error {calibration['error']:.3f}, at a mean probability of {calibration['mean_probability']:.3f}"
            )
    elif refit := sweep.snapshot.record.settings.refit:
        lines["Test"] = f"none of its own, since it trained on every image. That of '{refit.of}' is the best estimate."
    elif (data := sweep.snapshot.record.settings.data) and not data.test_fraction and sweep.state == "finished":
        lines["Test"] = "none, since data.test_fraction is 0. The validation score chose the winner, and flatters it."
    if sweep.snapshot.record.settings.limits:
        lines |= _about_limits(sweep, sweep.snapshot.trials[best.number])
    if confirmed := best.confirmation:
        kind = "folds" if confirmed["folds"] else "fresh seed(s)"
        text = f"on {confirmed['seeds']} {kind}: mean {sweep.metric} {show_score(confirmed['val_mean'])}"
        text += "" if confirmed["val_std"] is None else f" ± {confirmed['val_std']:.4f}"
        if confirmed["test_mean"] is not None:
            text += f", test accuracy {confirmed['test_mean']:.4f}"
        lines["Confirmed"] = text + ("" if confirmed["test_std"] is None else f" ± {confirmed['test_std']:.4f}")
    elif sweep.snapshot.record.settings.confirmation and sweep.state == "finished":
        is_over = sweep.snapshot.ranking.confirmed
        lines["Confirmed"] = "no: " + (
            "all its repeats failed." if is_over else "the time ran out first. Raise budget.time to finish it."
        )
    if reason := sweep.snapshot.case_for_more_time():
        lines["More time"] = f"would help: {reason}. Raise budget.time, and run again to continue."
    if reason := sweep.snapshot.reason_for_ending_early():
        lines["More time"] = f"is not needed: {reason}."
    if best.checkpoint:
        lines["Checkpoint"] = _short(Path(best.checkpoint))
        metric = sweep.snapshot.record.metric
        saved = metric.best_checkpoint(sweep.snapshot.trials[best.number].history)
        if saved:
            lines["Checkpoint"] += f", from epoch {show_epochs(saved.epoch, math.inf)}"
        if saved and saved.metrics[metric.name] != best.value:
            score = f"{metric.name} {show_score(saved.metrics[metric.name])}"
            lines["Checkpoint"] += f" ({score}: the best report came without a checkpoint)"
    if best.files:
        lines["Files"] = _short(Path(best.files))
    if sweep.state == "finished" and (sweep.folder / REPORT).exists():
        lines["Report"] = _short(sweep.folder / REPORT)
    warnings = (("Warning", text) for text in sweep.snapshot.warnings_of())
    return [f"{label:11} {printable(text)}" for label, text in (*lines.items(), *warnings)]


def _about_limits(sweep: Sweep, trial: Trial) -> dict[str, str]:
    from hpo.vision.limits import cost_of_limits, footprint_of

    lines, footprint = {"Limits": str(sweep.snapshot.record.settings.limits)}, footprint_of(trial)
    if footprint:
        lines["Limits"] += f". Its ONNX file takes {footprint}."
        lines["Limits"] += " The scores here are from before that, and `hpo export` scores it again." * footprint.int8
    if cost := cost_of_limits(sweep):
        lines["They cost"] = cost
    return lines


def _describe_test(test: Evaluation, metric: str) -> str:
    intervals, is_multi_label, parts = score_intervals(test), "thresholds" in test.details, []
    for name in dict.fromkeys([*headline_metrics(test, metric), *["f1"] * is_multi_label]):
        remarks = ["all labels right"] * (is_multi_label and name == "accuracy")
        if name in intervals:
            remarks.append("95% interval {:.3f} to {:.3f}".format(*intervals[name]))
        if (baseline := one_class_score(test, name)) is not None:
            remarks.append(f"always one class: {baseline:.3f}")
        value = show_score(test.metrics.get(name)) or "undefined"
        parts.append(f"{name} {value}" + (f" ({'; '.join(remarks)})" if remarks else ""))
    if test.cut_short:
        parts.append(f"on the {test.samples:,} images that there was time for. Run again to test on all.")
    return ", ".join(parts)


def _val_accuracy(ranking: Ranking, trial: Trial) -> str:
    """That of the trial's best result, for a sweep that ranks by loss. Empty if the trial reports none."""
    best = None if trial.state in BROKEN else ranking.metric.best_result(trial.history)
    accuracy = best.metrics.get("val_accuracy") if best else None
    return show_score(accuracy) if isinstance(accuracy, float) else ""


def _state(trial: Trial) -> str:
    if trial.replica_of is not None:
        return f"confirms {trial.replica_of}"
    return trial.shown_state if trial.in_space else f"{trial.shown_state}, outside"


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
