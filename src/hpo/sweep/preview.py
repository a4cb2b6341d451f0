"""What `check` shows beyond the plan itself."""

from dataclasses import dataclass

from hpo.domain.errors import InputError
from hpo.domain.trial import Trial, TrialState
from hpo.search.decisions import Start
from hpo.search.halving import rung_epochs
from hpo.search.strategy import Strategy
from hpo.spec.space import MEASURED, Point
from hpo.sweep.plan import Plan

_SAMPLES = 5


@dataclass(frozen=True)
class Preview:
    samples: list[tuple[Point, list[int | None]]]
    """The first trials, with their MEASURED sizes where those can be found without real tensors."""
    rungs: list[int]
    """The epochs at which the first trial is compared with the others."""
    resources: str


def preview(plan: Plan) -> Preview:
    from hpo.engine.resources import allot, this_machine

    nodes = this_machine()
    resources = allot(plan.settings.resources, nodes, plan.space.document).describe(nodes)
    strategy, trials, samples = Strategy(plan.settings, plan.space, plan.lessons), list[Trial](), []
    while len(trials) < _SAMPLES and isinstance(decision := strategy.decide(trials), Start):
        point = decision.point
        trials.append(Trial(len(trials), point.params, point.config, seed=0, state=TrialState.RUNNING))
        samples.append((point, [_measure(plan, point, quantity) for quantity in MEASURED]))
    return Preview(samples, sorted(set(rung_epochs(strategy.shares, trials[0].epochs))), resources)


def _measure(plan: Plan, point: Point, quantity: str) -> int | None:
    try:
        return plan.workshop.measure(point.config, quantity)
    except InputError:
        return None
