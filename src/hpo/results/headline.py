"""A sweep's result in a few plain sentences, with which its report opens."""

from collections.abc import Iterator

from hpo.core.formatting import show_score
from hpo.core.intervals import headline_metrics, one_class_score, score_intervals
from hpo.core.trial import Trial
from hpo.results.snapshot import Snapshot
from hpo.storage.records import SweepState


def headline(snapshot: Snapshot) -> list[str]:
    """Empty while no trial has a score."""
    leader = snapshot.ranking.leader
    if leader is None:
        return []
    sentences = [*_about_the_race(snapshot, leader), *_about_the_test(snapshot, leader)]
    if reason := snapshot.reason_for_ending_early():
        sentences.append(f"The sweep ended before its time: {reason}.")
    return sentences


def _about_the_race(snapshot: Snapshot, leader: Trial) -> Iterator[str]:
    ranking, metric = snapshot.ranking, snapshot.record.metric
    has_images, has_won = snapshot.record.settings.data is not None, snapshot.state is SweepState.FINISHED

    def named(trial: Trial) -> str:
        return f"{trial.number}, {_describe_model(trial)}," if has_images else str(trial.number)

    yield (
        f"Trial {named(leader)} {'won' if has_won else 'leads'} with {metric.name} "
        f"{show_score(metric.score(leader))}, where {'higher' if metric.maximize else 'lower'} is better."
    )
    best = metric.best_result(leader.history)
    if best and best.margin:
        why = "its head then learnt from the validation images too" if best.margin > 0 else "few images were validated"
        yield f"It is ranked as {show_score(metric.ranked_value(best))}, since {why}."
    rival = next((trial for trial in ranking.scored if trial is not leader and trial.is_eligible), None)
    if rival is None:
        return
    lead = metric.trial_loss(rival) - metric.trial_loss(leader)
    if lead >= 0:
        yield f"Trial {named(rival)} is next, " + (f"{show_score(lead)} behind." if lead else "with the same score.")
    else:
        why = "did worse when it was trained again" if ranking.confirmed else "was not trained in full"
        yield f"Trial {named(rival)} shows {show_score(metric.ranked_score(rival))}, but {why}."


def _about_the_test(snapshot: Snapshot, leader: Trial) -> Iterator[str]:
    if (test := leader.test) is None:
        return
    intervals = score_intervals(test)
    for name in headline_metrics(test, snapshot.record.metric.name):
        if name == "accuracy":
            is_right = "gets all labels right" if "thresholds" in test.details else "is right"
            text = f"{is_right} on {test.metrics[name]:.1%} of"
        else:
            text = f"has {test.metrics[name]:.1%} {name.replace('_', ' ')} on"
        text += f" {test.samples:,} test images"
        text += " (95% interval {:.1%} to {:.1%})".format(*intervals[name]) if name in intervals else ""
        if (baseline := one_class_score(test, name)) is not None:
            text += f", where always answering one class gives {baseline:.1%}"
        yield f"Trial {leader.number} {text}."
    if test.cut_short:
        yield "Those are only the test images that there was time for. The next run tests on all."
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
