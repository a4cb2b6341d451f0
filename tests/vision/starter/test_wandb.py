import math

import pytest
from ruamel.yaml import YAML

from hpo.core.errors import InputError
from hpo.sweep.init import starter_file
from hpo.sweep.plan import make_plan, read_sweep
from tests.support.processes import hpo
from tests.support.sweeps import Notes

WHOLE = """\
program: train.py
name: vit/first try
project: garments
method: bayes
metric: {name: val/acc, goal: maximize, target: 0.95}
run_cap: 30
early_terminate: {type: hyperband, min_iter: 3}
command: ["${env}", python, "${program}"]
parameters:
  learning_rate: {distribution: log_uniform, min: -9.21034, max: -4.60517}
  wd: {distribution: log_uniform_values, min: 1e-4, max: 0.1}
  batch-size: {values: [32, 64]}
  epochs: {value: 5}
  optimizer:
    parameters:
      name: {values: [Adam, SGD, nadam]}
      momentum: {min: 0.8, max: 0.99}
  model.d_model: {values: [64, 128]}
  model.n_heads: {values: [2, 4]}
  model.num_layers: {min: 2, max: 6}
  patch_size: {values: [4, 8]}
  num_workers: {value: 4}
"""


@pytest.fixture
def convert(tmp_path):
    def converted(text, warn=lambda message: None):
        (tmp_path / "wandb.yaml").write_text(text)
        printed = starter_file(tmp_path / "wandb.yaml", warn, print)
        remarks = "\n".join(line for line in printed.splitlines() if line.startswith("#"))
        return YAML(typ="safe").load(printed), remarks

    return converted


@pytest.fixture
def parameters(convert):
    """Converts the entries of `parameters`, and insists that the result is a valid sweep."""

    def converted(entries):
        warnings = []
        sweep, remarks = convert(f"method: random\nrun_cap: 5\nparameters: {{{entries}}}", warnings.append)
        assert not any("needs a change" in warning for warning in warnings), warnings
        return sweep["parameters"], remarks

    return converted


def test_a_whole_file(convert):
    sweep, remarks = convert(WHOLE)
    assert sweep == {
        "name": "vit-first try",
        "tracking": {"experiment": "garments"},
        "data": {"dataset": "fashion_mnist_sample", "image_size": 32},
        "metric": "val_accuracy",
        "search": {"sampler": "auto", "early_stopping": "asha"},
        "budget": {"trials": 30, "target": 0.95},
        "parameters": {
            "model": "vit",
            "optimizer": ["adam", "sgd"],
            "lr": {"min": 1e-4, "max": 1e-2, "log": True},
            "weight_decay": {"min": 1e-4, "max": 0.1, "log": True},
            "batch_size": [32, 64],
            "epochs": 5,
            "momentum": {"min": 0.8, "max": 0.99},
            "dim": [64, 128],
            "heads": [2, 4],
            "depth": {"min": 2, "max": 6},
            "patch_size": [4, 8],
        },
    }
    for left_out in ("train.py", "${program}", "min_iter: 3", "nadam", "num_workers: {value: 4}"):
        assert left_out in remarks
    del sweep["data"]["image_size"]  # Spares the test the resizing.
    assert len(make_plan(*read_sweep(sweep, ()), Notes()).space.varied) == 9


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("lr: {distribution: log_uniform, min: -7, max: 0}", {"min": math.exp(-7), "max": 1, "log": True}),
        (
            "lr: {distribution: inv_log_uniform, min: 2, max: 7}",
            {"min": math.exp(-7), "max": math.exp(-2), "log": True},
        ),
        ("lr: {distribution: inv_log_uniform_values, min: 1e-3, max: 1}", {"min": 1e-3, "max": 1, "log": True}),
        ("lr: {min: '1e-4', max: '1e-2'}", {"min": 1e-4, "max": 1e-2}),
        ("lr: {distribution: log_normal, mu: -6}", {"min": math.exp(-8), "max": math.exp(-4), "log": True}),
        ("dropout: {distribution: normal, mu: 0.1, sigma: 0.1}", {"min": 0, "max": 0.3}),
        ("dropout: {distribution: beta, a: 1, b: 2}", {"min": 0, "max": 1 / 3 + 2 / 18**0.5}),
        ("dropout: {distribution: q_uniform, min: 0.08, max: 0.52, q: 0.1}", {"min": 0.1, "max": 0.5, "q": 0.1}),
        ("dropout: {distribution: uniform, min: 0, max: 1}", {"min": 0, "max": 0.99}),
        ("mlp_ratio: {min: 2, max: 4}", {"min": 2, "max": 4, "q": 1}),
        ("mlp_ratio: {min: 2.0, max: 4}", {"min": 2, "max": 4}),
        ("depth: {distribution: uniform, min: 1.5, max: 6.5}", {"min": 2, "max": 6}),
        ("depth: {distribution: q_normal, mu: 6, sigma: 1}", {"min": 4, "max": 8}),
        ("batch_size: {distribution: q_uniform, min: 0, max: 60, q: 16}", {"min": 16, "max": 64, "q": 16}),
        (
            "batch_size: {distribution: q_log_uniform, min: 3.4657, max: 5.545, q: 8}",
            {"min": 32, "max": 256, "log": True, "q": 8},
        ),
        (
            "batch_size: {distribution: q_log_uniform_values, min: 2, max: 256, q: 8}",
            {"min": 8, "max": 256, "log": True, "q": 8},
        ),
        ("lr: {distribution: constant, value: 0.1}", 0.1),
        ("lr: {distribution: categorical, values: [0.1, 1e-2]}", [0.1, 0.01]),
        ("lr: 0.1", 0.1),
    ],
)
def test_distributions(written, expected, parameters):
    assert parameters(written)[0][written.split(":")[0]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("arch: {values: [ResNet-18, vgg16_bn, ViT]}", {"model": ["resnet18", "vgg16", "vit"]}),
        ("embed_dim: {value: 64}, layers: {values: [2, 4]}", {"model": "vit", "dim": 64, "depth": [2, 4]}),
        ("arch: {value: resnet}, layers: {value: [1, 2]}", {"model": "resnet", "layers": [1, 2]}),
        ("width: {value: 16}, use_bn: {value: false}", {"model": "vgg", "width": 16, "batch_norm": False}),
        ("trainer: {parameters: {optim: {parameters: {LearningRate: {value: 1}}}}}", {"model": "vit", "lr": 1}),
        ("train: {value: {max_epochs: 3}}, opt.type: RMSprop", {"model": "vit", "epochs": 3, "optimizer": "rmsprop"}),
        ("scheduler: [StepLR, null]", {"model": "vit", "schedule": ["step", "constant"]}),
        ("augment: {values: [true, false]}", {"model": "vit", "augmentation": ["crop_flip", "none"]}),
        (
            "model: resnet50, pretrained: {value: true}, backbone.lr: {value: 0.1}",
            {"model": "timm/resnet50", "pretrained": True, "backbone_lr": 0.1},
        ),
    ],
)
def test_spellings(written, expected, parameters):
    assert parameters(written)[0] == expected


@pytest.mark.parametrize(
    ("written", "remark"),
    [
        ("lr: {value: 0.1}, learning_rate: {value: 0.2}", "learning_rate: {value: 0.2} is left out: lr already sets"),
        ("mlp_ratio: 2, d_ff: 64", "d_ff: {value: 64} is left out: mlp_ratio already sets"),
        ("momentum: {value: 0.9}", "momentum: {value: 0.9} is left out: it is no setting of vit, adamw"),
        ("arch: {values: [resnet18, lenet]}", "arch: lenet is left out: it is neither built in"),
        ("lr: {values: [1, 2], probabilities: [0.9, 0.1]}", "lr.probabilities: [0.9, 0.1] is left out"),
        ("lr: {distribution: log_uniform, min: 1e-4, max: 0.1}", "write {min: 0.0001, max: 0.1, log: true}"),
        ("lr: {distribution: loguniform, min: 1, max: 2}", "Did you mean 'log_uniform'?"),
        ("lr: {distribution: log_uniform, min: 1, max: 1000}", "Did you mean log_uniform_values?"),
        ("lr: {distribution: log_uniform_values, min: 0, max: 1}", "a log range starts above 0"),
        ("lr: {min: 0.1}", "max is missing"),
        ("lr: {values: []}", "lr: [] is left out"),
        ("lr: {distribution: normal, mu: 1, sigma: 0.1}", "normal becomes an even range"),
        ("optimizer: {min: 0, max: 1}", "a range needs numbers"),
        ("img_size: {values: [32, 64]}", "img_size: [64] is left out: all trials share their data"),
        ('"x\\nmetric: val_loss": {value: "a\\nb"}', "x\\nmetric: val_loss"),
    ],
)
def test_nothing_is_dropped_in_silence(written, remark, parameters):
    assert remark in parameters(written)[1]


@pytest.mark.parametrize(
    ("written", "metric", "remark"),
    [
        ("{name: validation_loss, goal: minimize}", "val_loss", None),
        ("{name: val_macro_F1, goal: maximize}", "val_f1", None),
        ("{name: eval/balanced_accuracy}", "val_balanced_accuracy", None),
        ("{name: test_acc}", "val_accuracy", "compared on the validation split"),
        ("{name: val_loss, goal: maximize}", "val_loss", "metric.goal: maximize is left out"),
        ("{name: val_acc, target: 95}", "val_accuracy", "metric.target: 95 is left out"),
        ("{name: val_auroc}", "val_auc", None),
        ("{name: val/mAP}", "val_average_precision", None),
        ("{name: val_acc_top5}", "val_top5_accuracy", None),
        ("{name: val_acc_top3}", "val_accuracy", "{name: val_acc_top3} is left out"),
    ],
)
def test_metrics(written, metric, remark, convert):
    sweep, remarks = convert(f"method: grid\nmetric: {written}\nparameters: {{arch: {{value: vit}}}}")
    assert sweep["metric"] == metric
    assert remark in remarks if remark else "Left out" not in remarks


def test_a_grid_runs_whole_on_the_data_that_it_names(convert):
    sweep, _ = convert(
        '{"method": "grid", "parameters": {"dataset": {"value": "CIFAR-10"}, "img_size": {"value": 64}}}'
    )
    assert (sweep["search"], sweep.get("budget")) == ({"sampler": "grid", "early_stopping": "none"}, None)
    assert sweep["data"] == {"dataset": "cifar10", "image_size": 64}


def test_a_space_that_cannot_run_is_printed_with_a_warning(convert):
    warnings = []
    sweep, _ = convert("method: grid\nparameters: {d_model: {value: 64}, n_heads: {value: 3}}", warnings.append)
    assert sweep["parameters"]["heads"] == 3
    assert "heads (3) must divide dim (64)" in warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: bays\nparameters: {lr: 1}", "wandb.yaml:1: method: .* Did you mean 'bayes'"),
        ("parameters: {lr: 1}\nrun_cap: many", "wandb.yaml:2: run_cap: 'many' is not a whole number"),
        ("method: grid", "has a mapping of parameters"),
        ("data: {dataset: mnist}\nparameters: {lr: 1}", "a sweep file for hpo already"),
    ],
)
def test_bad_files(text, message, convert):
    with pytest.raises(InputError, match=message):
        convert(text)


def test_a_name_keeps_its_accents_however_they_are_stored_and_whatever_the_locale(tmp_path):
    (file := tmp_path / "wandb.yaml").write_bytes("name: Cafe\u0301\xa0one\nparameters: {lr: {value: 1}}\n".encode())
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "\nname: Café one\n" in hpo("init", file, env=ascii_locale, encoding="utf-8").stdout


@pytest.mark.parametrize(
    ("entries", "name", "value"),
    [
        ("base-lr: {value: 2e-6}, lr: {values: [0.003, 0.03]}", "lr", [0.003, 0.03]),
        ("base_lr: {value: 2e-6}, lr: {value: 0.01}", "lr", 0.01),
        ("lr: {value: 0.01}, learning_rate: {values: [0.1, 0.2]}", "lr", [0.1, 0.2]),
        ("model: {values: [finetuned]}, model.architecture: {values: [resnet34]}", "model", "resnet34"),
        ("model_name: {values: [resnet26d, convnext_tiny]}", "model", ["timm/resnet26d", "timm/convnext_tiny"]),
        ("batch_size_train: {values: [16, 32]}, batch_size_eval: {value: 8}", "batch_size", [16, 32]),
    ],
)
def test_the_usable_searched_and_exact_entry_wins(entries, name, value, parameters):
    assert parameters(entries)[0][name] == value


@pytest.mark.parametrize("entry", ["model: {value: my_net}", "lr: {value: 0.1}"])
def test_a_stand_in_model_gets_a_warning_of_its_own(entry, convert):
    convert(f"method: grid\nparameters: {{{entry}}}", (warnings := []).append)
    assert any("names no model that hpo can build, so" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("name", "text", "tool"),
    [
        ("a.yaml", "defaults:\n  - override hydra/sweeper: optuna\nlr: 0.1", "a Hydra config"),
        ("a.yaml", "searchSpaceFile: space.json\ntrialCommand: python train.py", "an NNI experiment"),
        ("a.json", '{"lr": {"_type": "loguniform", "_value": [0.001, 0.1]}}', "an NNI search space"),
    ],
)
def test_other_tools_files_are_named(name, text, tool, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"is {tool}, and `init` converts only W&B"):
        starter_file(tmp_path / name, print, print)
