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
    quick_trial_fraction: float = 1 / 3
    """If the leader is too slow to finish, a trial that needs at most this fraction of the time left goes first."""
    confirmation_fraction: float = 0.5
    """The most of the budget that is reserved for `confirm`."""

    # With `epochs: auto`
    leaders_fraction: float = 0.55
    """The fraction of the time that is kept for the best trials, for as long as the very best is still improving."""
    leaders_time_after_plateau: float = 3
    """Once the best trial has plateaued, only this many times its training time is kept."""
    slow_epoch_ratio: float = 4
    """A trial whose epochs cost this many times the leader's is also compared with it by epochs."""
    longest_job_seconds: float = 600
    """Late rungs are hours apart, and meanwhile another trial may have reached the target or taken the lead."""

    # With linear probes among the trials
    quick_probe_fraction: float = 1 / 8
    """A leading probe is finished first if that takes at most this fraction of the time left."""
    probe_exponent: float = 0.2
    """A probe's error is forecast to fall with this power of its images."""
    training_exponent: float = 0.5
    """Any other trial's is forecast to fall with this power of its time, which few exceed."""
    results_for_own_exponent: float = 3
    """From this many results on, it is forecast to fall no faster than it lately has. Earlier, it may yet take off."""
