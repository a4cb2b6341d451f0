"""What an earlier sweep has to teach a new one."""

import random
from collections.abc import Sequence
from typing import Any

from hpo.config.domains import Choice, Range
from hpo.config.parameters import NO_START, Case
from hpo.config.space import Point, Space
from hpo.core.metric import Metric
from hpo.core.trial import Trial, TrialState
from hpo.storage.records import WarmStartTrial

_BEST_KEPT = 20
_OTHERS_KEPT = 60


def lessons_of(trials: Sequence[Trial], metric: Metric, names: Sequence[str]) -> list[WarmStartTrial]:
    """Its best trials and an even sample of the rest, best first, with their values for `names`."""
    judged = [t for t in trials if t.replica_of is None and (t.history or t.state is TrialState.DIVERGED)]
    judged.sort(key=lambda trial: metric.loss(metric.score(trial)))
    step = max(1, -(-(len(judged) - _BEST_KEPT) // _OTHERS_KEPT))
    lessons = (
        WarmStartTrial(
            {name: trial.config[name] for name in names if name in trial.config}, round((place + 0.5) / len(judged), 4)
        )
        for place, trial in enumerate(judged)
        if place < _BEST_KEPT or (place - _BEST_KEPT) % step == 0
    )
    return [lesson for lesson in lessons if lesson.params]


def translate(lesson: WarmStartTrial, space: Space, rng: random.Random) -> Point:
    """The nearest point of this space. What the lesson cannot say is the `start` value, or else drawn."""

    def choose(name: str, case: Case) -> Any:
        value, domain = lesson.params.get(name), case.domain
        if name in lesson.params and isinstance(domain, Choice) and value in domain:
            return domain.values[domain.values.index(value)]
        if _is_number(value) and isinstance(domain, Range):
            return domain.snap(min(max(lesson.params[name], domain.low), domain.high))
        if _is_number(value) and all(map(_is_number, domain)):
            return min(domain, key=lambda listed: abs(listed - lesson.params[name]))
        return domain.sample(rng) if case.start is NO_START else case.start

    return space.draw(choose)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
