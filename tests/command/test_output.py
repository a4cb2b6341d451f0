import math

import pytest

from hpo.command.output import OutputReader
from hpo.config.settings import MetricSetting
from hpo.function.reports import BadMetricsError


def read(text, name="val_acc", pattern=None):
    reader = OutputReader([MetricSetting(name, "max", pattern)], ["lr"])
    pieces = [text.encode()[start : start + 7] for start in range(0, len(text.encode()), 7)]
    return [result for piece in (*pieces, b"") for result in reader.read(piece)]


@pytest.mark.parametrize(
    "line",
    [
        "val_acc=0.5",
        "val_acc: .5\r\n",
        "val_acc = 5e-1.",
        "[2031-01-02 12:30:45,123][__main__][INFO] - val_acc:0.5",
        '{"val_acc": 0.5, "note": "val_acc=9"}',
        'INFO {"val_acc": 0.5}',
        "{'val_acc': np.float64(0.5)}",
        "val_acc: tensor(0.5000, device='cuda:0')",
        "\x1b[32mval_acc\x1b[0m: \x1b[1m0.5\x1b[0m",
        " 10%| val_acc=0.1\r100%| val_acc=0.5\n",
        "best_val_acc=0.9, val_acc=0.5, val_acc_top5=0.8",
        "val_acc: 5,000/10,000 (50%)",
        "val_acc=0.5,lr=3",
        'val_acc=0.5 params={"depth": 3}',
    ],
)
def test_a_result_is_read_as_programs_print_it(line):
    assert [result["val_acc"] for result in read(line)] == [0.5]


def test_other_numbers_go_with_the_next_result_but_for_the_parameters():
    text = "Namespace(lr=0.1)\ntrain_loss: 2\nepoch=1 val_acc=0.3\nepoch=2 val_acc=0.4\n"
    assert read(text) == [{"train_loss": 2, "epoch": 1, "val_acc": 0.3}, {"epoch": 2, "val_acc": 0.4}]


def test_names_of_two_words_stay_apart():
    line = "Epoch #0 Train Loss: 2 Val Loss: 3 Val Accuracy: 0.5 took secs=4"
    assert read(line, "Val Accuracy") == [{"Train Loss": 2, "Val Loss": 3, "secs": 4, "Val Accuracy": 0.5}]


@pytest.mark.parametrize(
    ("name", "pattern", "line"),
    [
        ("Test accuracy", None, "Train accuracy: 0.9, Test accuracy: 0.5"),
        ("val/acc", None, '{"val": {"acc": 0.5}}'),
        ("right", r"got ([\d.]+) right", "The model got 0.5 right"),
    ],
)
def test_a_name_may_have_spaces_or_be_nested_and_a_pattern_finds_any_other_form(name, pattern, line):
    assert [result[name] for result in read(line, name, pattern)] == [0.5]


def test_nan_is_a_value_and_a_word_that_starts_like_one_is_not():
    (result,) = read("val_acc: info follows\nval_acc: NaN\n")
    assert math.isnan(result["val_acc"])


def test_a_name_that_stands_for_two_things_is_refused_within_a_line_and_named_across_lines():
    with pytest.raises(BadMetricsError, match="has 'loss' twice"):
        read("train loss: 1, val loss: 2", "loss")
    (reader := OutputReader([MetricSetting("loss", "min")], [])).read(b"train loss: 1\nval loss: 2\n")
    assert "both `train loss` and `val loss`" in reader.warning()
