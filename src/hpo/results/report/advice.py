"""What to try next, where the trials give grounds for it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from hpo.config.domains import Domain, Range
from hpo.core.formatting import count, show
from hpo.core.ranking import Ranking
from hpo.core.task import VISION
from hpo.core.trial import Trial, TrialState
from hpo.results.report.importance import FEWEST_TRIALS, Effect
from hpo.storage.records import SweepRecord

_EDGE = 0.15
"""The fraction of a range that counts as its end."""
_AS_GOOD = 0.005


def advise(
    sweep: SweepRecord, ranking: Ranking, percentiles: Mapping[int, float], found: Sequence[Effect]
) -> list[str]:
    ranked = sorted((t for t in ranking.leaderboard if t.number in percentiles), key=lambda t: percentiles[t.number])
    significant = [effect.parameter for effect in found if effect.significant]
    advice = []
    if sweep.varied and len(ranked) < FEWEST_TRIALS:
        advice.append(
            f"There are too few trials to tell which parameters matter: {len(ranked)} with a result, and it takes at "
            f"least {FEWEST_TRIALS}."
        )
    elif sweep.varied and not significant:
        advice.append(
            f"No parameter stands out from chance: {len(ranked)} trials are too few to tell, or none matters much "
            "within its range."
        )
    best = ranked[: min(max(4, len(ranked) // 5), 20)]
    for name in significant:
        advice += _about_parameter(name, sweep, best)
    return [*advice, *_about_divergence(ranked), *_about_winner(ranking, sweep.task.kind)]


def _about_parameter(name: str, sweep: SweepRecord, best: Sequence[Trial]) -> Iterator[str]:
    having = [trial for trial in best if name in trial.params]
    if len(having) < 3:
        return
    values, spans = (
        [trial.params[name] for trial in having],
        [span_of(sweep.domain_of(name, trial)) for trial in having],
    )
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
        is_least = usual.low == 0 or (usual.low == 1 and type(values[0]) is int)  # Such as a depth, or a count.
        remedy = f"Try leaving it at {show(usual.low)}." if is_least else "Try lower values."
        yield f"The best trials sit at the lower bound of {name} ({show(usual.low)}). {remedy}"
    else:
        low, high = show(min(values)), show(max(values))
        where = f"of {low}" if low == high else f"between {low} and {high}"
        yield f"The best trials have {name} {where}, and do not press against its bounds."


def _about_divergence(ranked: Sequence[Trial]) -> Iterator[str]:
    ranked = [trial for trial in ranked if type(trial.config.get("lr")) in (int, float)]
    if rates := [trial.config["lr"] for trial in ranked if trial.state is TrialState.DIVERGED]:
        sound = [trial.config["lr"] for trial in ranked if trial.state is not TrialState.DIVERGED]
        if len(rates) > 1 and sound and min(rates) > median(sound):
            yield f"{len(rates)} trials diverged, all with lr of {show(min(rates))} or more. Lower its upper bound."


def _about_winner(ranking: Ranking, task: str) -> Iterator[str]:
    winner, metric = ranking.winner, ranking.metric
    if winner is None or (peak := metric.best_result(winner.history)) is None:
        return
    if winner.epochs_done >= 6 and peak.epoch <= winner.epochs_done / 2:
        remedy = "augmentation" if task == VISION else "regularisation"
        yield (
            f"The winner peaked at epoch {round(peak.epoch, 1):g} of {round(winner.epochs_done, 1):g}. Fewer epochs "
            f"would do, or more {remedy} may put the rest to use."
        )

    def size(trial: Trial) -> float:
        return trial.measurements.get("num_parameters", math.inf)

    as_good = [t for t in ranking.candidates if metric.trial_loss(t) - metric.trial_loss(winner) <= _AS_GOOD]
    smallest = min(as_good, key=size)
    if 2 * size(smallest) <= size(winner) < math.inf:
        yield (
            f"Trial {smallest.number} comes within {_AS_GOOD} of the winner with {count(size(smallest))} "
            f"parameters in place of {count(size(winner))}."
        )


@dataclass(frozen=True)
class Span:
    """The range of numbers that the sweep file gave to one parameter of one trial."""

    low: float
    high: float
    log: bool

    def position(self, value: float) -> float:
        """From 0 at `low` to 1 at `high`."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def span_of(domain: Domain | None) -> Span | None:
    """None unless the domain is a range, or a list of three or more numbers."""
    if isinstance(domain, Range):
        return Span(domain.low, domain.high, domain.log) if domain.low < domain.high else None
    values = list(domain or ())
    if len(values) > 2 and all(type(value) in (int, float) for value in values):
        return Span(min(values), max(values), log=0 < 8 * min(values) <= max(values))
    return None
