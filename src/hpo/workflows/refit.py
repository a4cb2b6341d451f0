"""`hpo refit`: trains a sweep's winner again on all the labelled images, as a sweep of its own, and exports it."""

from collections.abc import Sequence
from pathlib import Path

from hpo.core.errors import InputError
from hpo.core.task import VISION, ExportOptions
from hpo.engine.interface import Engine
from hpo.inference.export import require_replaceable
from hpo.results.sweep import Sweep, open_sweep
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.runner import run_sweep
from hpo.vision.finding import found_model
from hpo.vision.refit import refit_document
from hpo.vision.shipping import ship


def refit(
    folder: str,
    destination: Path,
    *,
    epochs: int | None = None,
    images: Path | None = None,
    overrides: Sequence[str] = (),
    engine: Engine,
    reporter: ProgressReporter,
    mirrored: bool = True,
) -> list[str]:
    """The refit's own sweep folder is beside the first one's. Returns the lines of a summary."""
    searched = open_sweep(folder)
    if searched.snapshot.record.task.kind != VISION:
        raise InputError(f"{folder} trained your own function, which has its own data. Call it with `best.params`.")
    require_replaceable(destination)
    with found_model(searched.folder) as model:
        winner = searched.snapshot.ranking.leader
        assert winner is not None
        if searched.state != "finished":
            reporter.warn(f"{searched.name} has not finished. Its best trial so far, {winner.number}, is refitted.")
        if epochs and winner.is_single_pass:
            reporter.warn("The winner is a linear probe, which sees each image once. So --epochs changes nothing.")
        reporter.phase("Reading the images")
        document = refit_document(
            searched.name,
            searched.snapshot.record,
            winner,
            model,
            epochs=epochs,
            images=images,
            overrides=overrides,
            progress=reporter.track,
            warn=reporter.warn,
        )
        sweep = run_sweep(document, searched.folder.parent, engine=engine, reporter=reporter, mirrored=mirrored)
    with found_model(sweep.folder) as refitted:
        has_limits, int8 = searched.snapshot.record.settings.limits, bool(winner.measurements.get("int8"))
        options = ExportOptions("onnx", int8) if has_limits else ExportOptions()
        return [*_summary(searched, sweep), *ship(refitted, destination, options, reporter.track, reporter.warn)]


def _summary(searched: Sweep, refitted: Sweep) -> list[str]:
    assert searched.best is not None and refitted.best is not None
    number, accuracy = searched.best.number, searched.best.test_accuracy
    images = refitted.snapshot.record.task.details["training_images"]
    estimate = "" if accuracy is None else f" With fewer images, trial {number} had a test accuracy of {accuracy:.4f}."
    return [
        f"Trained the settings of trial {number} on all {images:,} images, for {refitted.best.epochs} epoch(s).",
        f"This model has no test score of its own, since no image was held out.{estimate}",
        *(f"About that score: {warning}" for warning in searched.warnings if accuracy is not None),
        "`hpo evaluate` scores it on new images.",
    ]
