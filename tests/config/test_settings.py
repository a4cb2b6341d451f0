import pytest

from hpo.config.document import document_of
from hpo.config.settings import parse_settings
from hpo.core.errors import InputError
from hpo.sweep.plan import read_sweep


def settings(**sections):
    return read_sweep({"data": {"dataset": "mnist"}, "parameters": {}, **sections}, ())[1]


@pytest.mark.parametrize(
    ("written", "seconds"), [(90, 90), ("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Hours", 5400), ("2d", 172800)]
)
def test_durations(written, seconds):
    assert settings(budget={"time": written}).budget.time == seconds


@pytest.mark.parametrize(
    ("sections", "limit"),
    [
        ({}, 20),
        ({"budget": {"trials": "1e2"}}, 100),
        ({"budget": {"time": 5}}, None),
        ({"search": {"sampler": "Grid"}}, None),
    ],
)
def test_the_trial_limit(sections, limit):
    assert settings(**sections).trial_limit == limit


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"budget": {"trails": 3}}, "budget.trails: unknown key. Did you mean 'trials'"),
        ({"budjet": {}}, "Did you mean 'budget'"),
        ({"budget": 5}, "must be a mapping, with keys from: trials, time"),
        ({"budget": {"trials": 0}}, "budget.trials: .*greater than or equal to 1"),
        ({"budget": {"trials": True}}, "true is not a number"),
        ({"budget": {"time": "soon"}}, "not a duration"),
        ({"metric": "val_acuracy"}, "Did you mean 'val_accuracy'"),
        ({"data": {"dataset": "cifar-1O"}}, "Did you mean 'cifar10'"),
        ({"name": None}, "name: this has no value"),
        ({"search": {"sampler": None}}, "search.sampler: this has no value"),
        ({"data": None}, "Give either `path`"),
        ({"data": {}}, "Give either `path`"),
        ({"resources": {"gpus_per_trial": 2}}, "An image trial trains on one GPU"),
        ({"resources": {"gpus_per_trial": 1.5}}, "whole GPUs, or a share"),
        ({"tracking": {"uri": "mlruns"}}, "not a tracking server"),
        *(
            ({"name": name}, "cannot name a folder")
            for name in ("../up", "/etc", "..", ".mlflow", "a\\b", " ", "x" * 201)
        ),
    ],
    ids=str,
)
def test_a_bad_setting_names_its_key_and_the_fix(sections, message):
    with pytest.raises(InputError, match=message):
        settings(**sections)


def test_the_stored_settings_are_a_sweep_file_without_credentials():
    resolved = settings(tracking={"uri": "https://ann:s3cr@t@mlflow.example/?token=abc"}).resolved()
    assert resolved["tracking"]["uri"] == "https://mlflow.example/?token=***"
    assert parse_settings(document_of(resolved)).resolved() == resolved


def test_every_number_may_be_written_as_text():
    numbers = {
        "data": {"image_size": 32, "channels": 3, "val_fraction": 0.2, "test_fraction": 0.1, "seed": 7},
        "budget": {"trials": 5, "time": 60, "target": 0.9},
        "resources": {"gpus_per_trial": 0.5, "cpus_per_trial": 2, "max_concurrent": 3},
        "search": {"seed": 1, "max_paused": 4},
        "confirm": {"top": 2, "seeds": 2},
    }
    numbers["data"]["dataset"] = "mnist"
    quoted = {section: {key: str(value) for key, value in keys.items()} for section, keys in numbers.items()}
    assert settings(**quoted) == settings(**numbers)
