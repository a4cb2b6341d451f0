import io

from rich.console import Console

from hpo.core.job import Heartbeat, Phase
from hpo.display.live import LiveReporter
from hpo.storage.ledger import Ledger
from tests.support.sweeps import Notes, run_here, small_sweep

TRAINING = {1: Heartbeat(Phase.TRAINING, epoch=1.25, loss=0.6123, images_per_second=3400.2)}
SHOWN = "trial 1 training, epoch 1.25/3, loss 0.612, 3,400 images/s"


def screen(reporter):
    console = Console(file=io.StringIO(), width=100)
    console.print(reporter.live.get_renderable())
    return console.file.getvalue()


def test_the_terminal_names_the_phase_with_its_time_and_then_shows_each_trials_progress(clock, tmp_path):
    ledger, reporter = Ledger(run_here(small_sweep(), tmp_path, jobs=2).folder), LiveReporter()
    try:
        reporter.phase("Starting the workers")
        clock.seconds += 7
        reporter.show(ledger, {}, 7, 2)
        assert "Starting the workers (7s)" in screen(reporter)
        reporter.show(ledger, TRAINING, 8, 2)
        assert SHOWN in screen(reporter)
    finally:
        reporter.live.stop()


def test_each_phase_of_a_run_is_named(tmp_path):
    notes, phases = Notes(), []
    notes.phase = phases.append
    run_here(small_sweep(budget={"trials": 1}), tmp_path, notes=notes)
    assert phases == [
        "Reading the images",
        "Loading Ray",
        "Preparing the models",
        "Starting Ray",
        "Starting the workers",
        "Writing the report",
        "Updating MLflow",
        "",
    ]


def test_a_log_is_never_silent_for_longer_than_half_a_minute(clock, tmp_path):
    ledger, notes = Ledger(run_here(small_sweep(), tmp_path, jobs=2).folder), Notes()
    notes.show(ledger, TRAINING, 0, 2)
    clock.seconds += 30
    notes.show(ledger, TRAINING, 30, 2)
    assert notes.lines == [f"[   30s] {SHOWN}"]
