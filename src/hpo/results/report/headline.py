"""A sweep's result in a few plain sentences, with which its report opens."""

from collections.abc import Iterator

from hpo.core.formatting import show_score
from hpo.core.intervals import score_intervals
from hpo.core.trial import Trial
from hpo.results.snapshot import Snapshot
from hpo.storage.records import SweepState


def headline(snapshot: Snapshot) -> list[str]:
    """Empty while no trial has a score."""
    leader = snapshot.ranking.leader
    return [] if leader is None else [*_about_the_race(snapshot, leader), *_about_the_test(snapshot, leader)]


def _about_the_race(snapshot: Snapshot, leader: Trial) -> Iterator[str]:
    ranking, metric = snapshot.ranking, snapshot.record.metric
    has_images, has_won = snapshot.record.settings.data is not None, snapshot.state is SweepState.FINISHED

    def named(trial: Trial) -> str:
        return f"{trial.number}, {_describe_model(trial)}," if has_images else str(trial.number)

    yield (
        f"Trial {named(leader)} {'won' if has_won else 'leads'} with a {metric.name} of "
        f"{show_score(metric.score(leader))}, where {'higher' if metric.maximize else 'lower'} is better."
    )
    rival = next((trial for trial in ranking.scored if trial is not leader and trial.is_eligible), None)
    if rival is None:
        return
    lead = metric.loss(metric.score(rival)) - metric.loss(metric.score(leader))
    if lead >= 0:
        yield f"Trial {named(rival)} is next, " + (f"{show_score(lead)} behind." if lead else "with the same score.")
    else:
        shown = show_score(metric.score(rival))
        yield f"Trial {named(rival)} shows {shown}, but a lead of that size may well be chance."


def _about_the_test(snapshot: Snapshot, leader: Trial) -> Iterator[str]:
    if (test := leader.test) is None:
        return
    low, high = score_intervals(test)["accuracy"]
    is_right = "gets all labels right" if "thresholds" in test.details else "is right"
    yield (
        f"Trial {leader.number} {is_right} on {test.metrics['accuracy']:.1%} of {test.samples:,} test images "
        f"(95% interval {low:.1%} to {high:.1%})."
    )
    if snapshot.record.task.details.get("test_was_cut"):
        yield "The test split was cut from the training images, so images from another source may score lower."


def _describe_model(trial: Trial) -> str:
    model: str = trial.config["model"].removeprefix("hf/").removeprefix("timm/")
    if trial.is_single_pass:
        model = f"a linear head on {model}"
    elif trial.config.get("pretrained") or trial.config.get("weights"):
        model = f"{model} fine-tuned"
    elif ":" not in model:
        model = f"{model} from scratch"
    return model + (f" at {trial.params['image_size']} px" if "image_size" in trial.params else "")
