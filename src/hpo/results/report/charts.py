"""The report's charts, as the JSON that plotly.js draws. Plotly reads tags in text, so users' text is escaped."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from hpo.core.formatting import count, show, show_config, show_epochs, show_score
from hpo.core.ranking import Ranking, best_so_far
from hpo.core.trial import Trial, TrialState
from hpo.results.report.advice import span_of
from hpo.storage.records import SweepRecord

Chart = dict[str, Any]
_WINNER, _FULL, _PARTIAL, _FRONT = "#e8590c", "#2b5fd9", "#a9b6cf", "#14925a"
_MOST_CURVES = 200
_LONGEST_LABEL = 12
"""A parameter with a longer value, such as a backbone's name, gets a wide chart with a row for each value."""
_MOST_TICKS = 5
_MOST_MARKERS = 8
"""A curve with more results than this is drawn as a plain line."""
_MOST_PARAMETERS_IN_A_TOOLTIP = 8
"""There is a chart for each parameter, so naming them all in each would make the page grow with their square."""


class Charts:
    def __init__(self, sweep: SweepRecord, ranking: Ranking, parameters: Sequence[str]) -> None:
        """`parameters` are the searched ones, the most important first."""
        self._parameters = parameters
        self._labels: dict[int, str] = {}
        self._sweep, self._ranking, self._metric = sweep, ranking, ranking.metric
        self._scored = [trial for trial in ranking.leaderboard if ranking.metric.score(trial) is not None]

    def progress(self) -> Chart | None:
        if len(steps := best_so_far(self._ranking)) < 2:
            return None
        total = sum(trial.seconds for trial in self._ranking.leaderboard)
        unit, size = ("hours", 3600) if total > 3 * 3600 else ("minutes", 60) if total > 180 else ("seconds", 1)
        line = {
            "x": [step.seconds / size for step in steps] + [total / size],
            "y": [step.value for step in (*steps, steps[-1])],
            "hovertext": [f"trial {step.trial}: {show_score(step.value)}" for step in (*steps, steps[-1])],
            "mode": "lines+markers",
            "line": {"shape": "hv", "color": _FULL},
            "marker": {"size": [6] * len(steps) + [0], "opacity": 1},
        }
        return self._chart([line], {"title": {"text": f"{unit} of training, over all trials"}, "rangemode": "tozero"})

    def curve_names(self) -> list[str]:
        """The sweep's metric, and then `train_loss` or else another number that the leader's results hold."""
        reported = self._scored[0].history[-1].metrics
        others = [name for name, value in reported.items() if type(value) is float and name != self._metric.name]
        return [self._metric.name, *sorted(others, key=lambda name: name != "train_loss")[:1]]

    def curves(self, name: str) -> Chart:
        lines = [
            {
                "x": [result.epoch for result in trial.history],
                "y": [_plotted(result.metrics.get(name)) for result in trial.history],
                "meta": [escape(name, quote=False), self._label(trial)],
                "hovertemplate": "<b>%{meta[0]} %{y} at epoch %{x:.3~f}</b><br>%{meta[1]}<extra></extra>",
                "mode": "lines" if len(trial.history) > _MOST_MARKERS else "lines+markers",
                "line": {"color": (colour := self._colour(trial)), "width": 3 if colour == _WINNER else 1.3},
                "marker": {"color": colour, "size": 5},
            }
            for trial in self._back_to_front(self._scored[:_MOST_CURVES])
        ]
        longest = max(trial.epochs_done for trial in self._scored)
        epochs = [trial.history[0].epoch for trial in self._scored] + [longest]
        # A probe's whole curve lies within the first epoch, next to others of a hundred epochs.
        axis = _log_axis(epochs, "{:g}".format) if min(epochs) < 1 else {"dtick": 1} if longest <= 12 else {}
        return self._chart(lines, {"title": {"text": "epoch"}, **axis}, name)

    def parameters(self) -> list[Chart]:
        return list(filter(None, map(self.parameter, self._parameters)))

    def parameter(self, name: str) -> Chart | None:
        """None unless the trials with a score differ in it. Two dots are shown only if one is the winner."""
        trials = [trial for trial in self._scored if name in trial.params]
        values = [trial.params[name] for trial in trials]
        if len(set(map(repr, values))) < 2 or (len(trials) < 3 and self._ranking.leader not in trials):
            return None
        axis: dict[str, Any] = {"title": {"text": escape(name, quote=False)}}
        if not all(type(value) in (int, float) for value in values):
            axis |= {"type": "category", "categoryorder": "category ascending"}
            chart = self._scatter(trials, lambda trial: escape(show(trial.params[name]), quote=False), axis)
            return _sideways(chart) if max(len(show(value)) for value in values) > _LONGEST_LABEL else chart
        if len(distinct := sorted(set(values))) <= 6:
            axis |= {"tickvals": distinct, "ticktext": [show(value) for value in distinct]}
        span = span_of(self._sweep.domain_of(name, trials[0]))
        if span and span.log and min(values) > 0:
            axis = _log_axis(values, "{:g}".format) | axis
        return self._scatter(trials, lambda trial: trial.params[name], axis)

    def cost(self, name: str) -> Chart | None:
        """The score against a measurement or a further objective. A Pareto front is ringed."""
        found = {t.number: t.measurements.get(name, self._ranking.values(t).get(name)) for t in self._scored}
        values = {number: value for number, value in found.items() if value is not None}
        if len(set(values.values())) < 2 and not self._ranking.front:
            return None
        if not (trials := [trial for trial in self._scored if trial.number in values]):
            return None
        axis = {"title": {"text": escape(name, quote=False)}, **_log_axis(list(values.values()), count)}
        axis["tickformat"] = "~s" if max(values.values()) >= 100_000 else ",~g"
        is_maximised = any(each.name == name and each.maximize for each in self._ranking.objectives)
        chart = self._scatter(trials, lambda trial: values[trial.number], axis)
        front = sorted((t for t in self._ranking.front if t.number in values), key=lambda trial: values[trial.number])
        rings = {
            "x": [values[trial.number] for trial in front],
            "y": [self._metric.ranked_score(trial) for trial in front],
            "mode": "lines+markers" if len(self._ranking.objectives) == 2 else "markers",
            "line": {"shape": "vh" if is_maximised else "hv", "color": _FRONT, "width": 1.5},
            "marker": {"symbol": "circle-open", "size": 17, "color": _FRONT},
            "hoverinfo": "skip",
        }
        return {**chart, "data": [*([rings] if front else []), *chart["data"]]}

    def _scatter(self, trials: Sequence[Trial], x: Callable[[Trial], Any], axis: dict[str, Any]) -> Chart:
        trials = self._back_to_front(trials)
        colours = [self._colour(trial) for trial in trials]
        points = {
            "x": [x(trial) for trial in trials],
            "y": [self._metric.ranked_score(trial) for trial in trials],
            "hovertext": [self._label(trial) for trial in trials],
            "mode": "markers",
            "marker": {"color": colours, "size": [12 if c == _WINNER else 8 for c in colours], "opacity": 0.9},
        }
        return self._chart([points], axis)

    def _chart(self, traces: list[dict[str, Any]], axis: dict[str, Any], y_title: str | None = None) -> Chart:
        y_title = y_title or ("ranked as" if self._ranking.has_margins else self._metric.name)
        return {
            "data": [{"hoverinfo": "text", **trace} for trace in traces],
            "layout": {"xaxis": axis, "yaxis": {"title": {"text": escape(y_title, quote=False)}}},
        }

    def _colour(self, trial: Trial) -> str:
        return _WINNER if trial is self._ranking.leader else _FULL if trial.state is TrialState.COMPLETED else _PARTIAL

    def _back_to_front(self, trials: Sequence[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: (_PARTIAL, _FULL, _WINNER).index(self._colour(trial)))

    def _label(self, trial: Trial) -> str:
        if trial.number not in self._labels:
            epochs = show_epochs(trial.epochs_done, trial.epochs)
            names = [name for name in self._parameters if name in trial.params]
            shown, others = names[:_MOST_PARAMETERS_IN_A_TOOLTIP], len(names) - _MOST_PARAMETERS_IN_A_TOOLTIP
            lines = [f"trial {trial.number}: {show_score(self._metric.score(trial))} at best, in {epochs} epochs"]
            lines += [show_config({name: trial.params[name]}) for name in shown] + [f"and {others} more"] * (others > 0)
            self._labels[trial.number] = "<br>".join(escape(line, quote=False) for line in lines)
        return self._labels[trial.number]


def _sideways(chart: Chart) -> Chart:
    (points,), layout = chart["data"], chart["layout"]
    return {
        "data": [{**points, "x": points["y"], "y": points["x"]}],
        "layout": {"xaxis": layout["yaxis"], "yaxis": {**layout["xaxis"], "title": None}},
        "is_wide": True,
    }


def _plotted(value: Any) -> float | None:
    """Five significant digits keep the page small. Anything but a number leaves a gap in the line."""
    return float(f"{value:.5g}") if type(value) in (int, float) else None


def _log_axis(values: Sequence[float], label: Callable[[float], str]) -> dict[str, Any]:
    """At most five round ticks, which is what a small chart has room for. A short span stays linear."""
    low, high = min(values), max(values)
    if low <= 0 or high < 4 * low:
        return {}
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for step in steps if low / 1.2 <= (tick := step * 10.0**power) <= high * 1.2]
        if len(ticks) <= _MOST_TICKS:
            break
    ticks = ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
    return {"type": "log", "tickvals": ticks, "ticktext": [label(tick) for tick in ticks]}
