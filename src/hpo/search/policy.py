"""The constants by which the schedulers divide a time budget."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerPolicy:
    """A benchmark switches a rule off by giving its field a value that never binds, such as 0 or infinity."""

    safety_margin: float = 1.25
    """Time is reserved with this factor: epochs vary, and a job has to be started and its checkpoints written."""
    shortest_job_seconds: float = 0.3
    slow_test_seconds: float = 2
    """A trial that takes the lead late is tested at once if its test takes longer than this."""

    # With a fixed number of epochs
    first_job_fraction: float = 1 / 8
    """A trial that has not reached its first rung after this fraction of the budget is paused."""
    finishing_fraction: float = 0.7
    """The most of the budget that is reserved for finishing the leader, so that one slow trial cannot take it all."""
    confirmation_fraction: float = 0.5
    """The most of the budget that is reserved for `confirm`."""

    # With `epochs: auto`
    first_rung_fraction: float = 1 / 60
    """A new trial pauses at the rung that is nearest to this fraction of the budget."""
    listed_job_factor: float = 0.6
    """A listed point's first job gets at least this times the root of the budget's seconds, so 7 s of two minutes.
    Such points differ in kind, and none shows its worth during its warm-up."""
    leaders_fraction: float = 0.55
    """The fraction of the time that is kept for the best trials."""
    slow_epoch_ratio: float = 4
    """A trial whose epochs cost this many times the leader's is also compared with it by epochs."""
    drops_trials_out_of_reach: bool = True
    longest_job_seconds: float = 600
    """Late rungs are hours apart, and meanwhile another trial may have reached the target or taken the lead."""
