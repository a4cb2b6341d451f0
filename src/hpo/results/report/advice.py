"""What to try next, where the trials give grounds for it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from hpo.config.expressions import Expression
from hpo.core.formatting import count, show
from hpo.core.hyperparameter import Hyperparameter, as_number
from hpo.core.ranking import Ranking
from hpo.core.trial import Trial, TrialState
from hpo.results.report.importance import FEWEST_TRIALS, Effect
from hpo.storage.records import SweepRecord

_EDGE = 0.15
"""The share of a range that counts as its end."""
_AS_GOOD = 0.005


def advise(sweep: SweepRecord, ranking: Ranking, standing: Mapping[int, float], found: Sequence[Effect]) -> list[str]:
    judged = sorted((t for t in ranking.leaderboard if t.number in standing), key=lambda t: -standing[t.number])
    clear = [effect.parameter for effect in found if effect.clear]
    advice = []
    if sweep.varied and len(judged) < FEWEST_TRIALS:
        advice.append(
            f"There are too few trials to tell which parameters matter: {len(judged)} with a result, and it takes at "
            f"least {FEWEST_TRIALS}."
        )
    elif sweep.varied and not clear:
        advice.append(
            f"No parameter stands out from chance: {len(judged)} trials are too few to tell, or none matters much "
            "within its range."
        )
    best = judged[: min(max(4, len(judged) // 5), 20)]
    for name in clear:
        advice += _about_parameter(name, sweep.settings["parameters"][name], best)
    return [*advice, *_about_divergence(judged), *_about_winner(ranking)]


def _about_parameter(name: str, entry: Any, best: Sequence[Trial]) -> Iterator[str]:
    having = [trial for trial in best if name in trial.params]
    if len(having) < 3:
        return
    values, spans = [trial.params[name] for trial in having], [span_of(entry, trial) for trial in having]
    usual = max(spans, key=spans.count)
    if usual is None:
        if len(having) == len(best) and all(value == values[0] for value in values):
            yield f"The {len(best)} best trials all have {name} = {show(values[0])}. Search more around that choice."
        return
    values = [value for value, span in zip(values, spans, strict=True) if span == usual]
    position = median(map(usual.position, values))
    if position >= 1 - _EDGE:
        yield f"The best trials sit at the upper bound of {name} ({show(usual.high)}). Try higher values."
    elif position <= _EDGE:
        remedy = "Try lower values." if usual.low else "Try leaving it at 0."
        yield f"The best trials sit at the lower bound of {name} ({show(usual.low)}). {remedy}"
    else:
        low, high = show(min(values)), show(max(values))
        where = f"of {low}" if low == high else f"between {low} and {high}"
        yield f"The best trials have {name} {where}, and do not press against its bounds."


def _about_divergence(judged: Sequence[Trial]) -> Iterator[str]:
    if rates := [trial.config["lr"] for trial in judged if trial.state is TrialState.DIVERGED]:
        sound = [trial.config["lr"] for trial in judged if trial.state is not TrialState.DIVERGED]
        if len(rates) > 1 and sound and min(rates) > median(sound):
            yield f"{len(rates)} trials diverged, all with lr of {show(min(rates))} or more. Lower its upper bound."


def _about_winner(ranking: Ranking) -> Iterator[str]:
    if (winner := ranking.winner) is None:
        return
    metric = ranking.metric
    if winner.epochs >= 6 and (peak := metric.best_epoch(winner.history).epoch) <= winner.epochs / 2:
        yield (
            f"The winner peaked at epoch {peak} of {winner.epochs}. Fewer epochs would do, or more augmentation may "
            "put the rest to use."
        )
    as_good = [
        t for t in ranking.contenders if metric.loss(metric.score(t)) - metric.loss(metric.score(winner)) <= _AS_GOOD
    ]
    smallest = min(as_good, key=lambda trial: trial.num_parameters or math.inf)
    if smallest.num_parameters and winner.num_parameters and 2 * smallest.num_parameters <= winner.num_parameters:
        yield (
            f"Trial {smallest.number} comes within {_AS_GOOD} of the winner with {count(smallest.num_parameters)} "
            f"parameters in place of {count(winner.num_parameters)}."
        )


@dataclass(frozen=True)
class Span:
    low: float
    high: float
    log: bool

    def position(self, value: float) -> float:
        """From 0 at `low` to 1 at `high`."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def span_of(entry: Any, trial: Trial) -> Span | None:
    """`entry` is the parameter as it was written. None unless it is a range or a list of three or more numbers."""
    if isinstance(entry, dict) and "cases" in entry:
        return span_of(_case_for(entry["cases"], trial), trial)
    if isinstance(entry, dict) and "min" in entry:
        low, high = as_number(entry["min"]), as_number(entry["max"])
        return Span(low, high, Hyperparameter("", bool, False).parse(entry.get("log", False))) if low < high else None
    listed = entry.get("values") if isinstance(entry, dict) else entry
    values = [as_number(value) for value in listed] if isinstance(listed, list) else []
    if all(type(value) in (int, float) for value in values) and len(set(values)) > 2:
        return Span(min(values), max(values), log=0 < 8 * min(values) <= max(values))
    return None


def _case_for(cases: list[Any], trial: Trial) -> Any:
    known = {name: Hyperparameter(name, None, None) for name in trial.config}
    for case in cases:
        try:
            if not isinstance(case, dict) or "when" not in case or Expression(case["when"], known).holds(trial.config):
                return case
        except ValueError:  # It turns on something that the trial does not record, such as image_size.
            break
    return None
