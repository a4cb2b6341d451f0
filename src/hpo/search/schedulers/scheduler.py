"""Chooses a sweep's scheduler."""

from collections.abc import Sequence

from hpo.config.settings import Settings
from hpo.config.space import Space
from hpo.search.policy import SchedulerPolicy
from hpo.search.rungs import policy_for
from hpo.search.samplers.searcher import Searcher
from hpo.search.schedulers.auto_epochs import AutoEpochsScheduler
from hpo.search.schedulers.base import BaseScheduler
from hpo.search.schedulers.fixed_epochs import FixedEpochsScheduler
from hpo.storage.records import WarmStartTrial


def create_scheduler(
    settings: Settings,
    space: Space,
    warm_start_trials: Sequence[WarmStartTrial] = (),
    *,
    has_test_split: bool = True,
    classes: int | None = None,
    policy: SchedulerPolicy | None = None,
) -> BaseScheduler:
    kind = AutoEpochsScheduler if space.has_auto_epochs else FixedEpochsScheduler
    searcher, halving = Searcher(settings, space, warm_start_trials), policy_for(settings, space, policy)
    chance = 1 / classes if classes else 0
    return kind(settings, searcher, halving, policy or SchedulerPolicy(), has_test_split=has_test_split, chance=chance)
