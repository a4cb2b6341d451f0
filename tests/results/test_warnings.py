from dataclasses import replace

import pytest

from hpo.cli.commands import export
from hpo.core.metric import Metric
from hpo.core.trial import Evaluation, SavedFile
from hpo.display.tables import print_summary
from hpo.results.warnings import _test_warnings
from tests.support.invented import invented_result, invented_trial
from tests.support.sweeps import run_here, small_sweep


@pytest.mark.parametrize(
    ("validated", "rows", "said"),
    [
        (0.55, [[52, 48], [47, 53]], ["cannot be told from guessing"]),
        (0.95, [[950, 0], [50, 0]], ["cannot be told from guessing"]),
        (0.95, [[75, 25], [25, 75]], ["far under its 95.0%"]),
        (0.95, [[88, 12], [10, 90]], []),
        (0.90, [[3, 1], [1, 3]], ["cannot be told from guessing"]),
        (0.90, [[2, 0], [0, 2]], []),
    ],
    ids=["chance", "always the common class", "a gap", "a small gap", "too few images", "few, but all right"],
)
def test_a_test_score_at_chance_or_far_under_validation_is_remarked_on(validated, rows, said):
    images = sum(map(sum, rows))
    metrics = {
        "accuracy": (rows[0][0] + rows[1][1]) / images,
        "balanced_accuracy": (rows[0][0] / sum(rows[0]) + rows[1][1] / sum(rows[1])) / 2,
    }
    test = Evaluation(
        metrics, images, {"confusion": [[a, b, rows[a][b]] for a in (0, 1) for b in (0, 1) if rows[a][b]]}
    )
    history = (replace(invented_result(1, validated), weights=SavedFile("weights")),)
    warnings = _test_warnings(
        invented_trial(0, {}, 0, history=history, test=test), Metric("val_accuracy", maximize=True)
    )
    assert all(words in warning for words, warning in zip(said, warnings, strict=True))


def test_the_summary_the_report_and_export_all_say_it(tmp_path, capsys):
    sweep = run_here(small_sweep({"lr": 1e-12, "epochs": 1}), tmp_path)
    print_summary(sweep)
    export(str(sweep.folder), tmp_path / "model")
    assert all("from guessing" in text for text in (*capsys.readouterr(), (sweep.folder / "report.html").read_text()))
