"""What an earlier sweep has to teach a new one."""

from collections.abc import Sequence

from hpo.domain.metric import Metric
from hpo.domain.record import Lesson
from hpo.domain.trial import Trial, TrialState

_BEST_KEPT = 20
_OTHERS_KEPT = 60


def lessons_of(trials: Sequence[Trial], metric: Metric, names: Sequence[str]) -> list[Lesson]:
    """Its best trials and an even sample of the rest, best first, with their values for `names`."""
    judged = [t for t in trials if t.replica_of is None and (t.history or t.state is TrialState.DIVERGED)]
    judged.sort(key=lambda trial: metric.loss(metric.score(trial)))
    step = max(1, -(-(len(judged) - _BEST_KEPT) // _OTHERS_KEPT))
    lessons = (
        Lesson({name: trial.config[name] for name in names if name in trial.config}, round(place / len(judged), 4))
        for place, trial in enumerate(judged)
        if place < _BEST_KEPT or (place - _BEST_KEPT) % step == 0
    )
    return [lesson for lesson in lessons if lesson.params]
