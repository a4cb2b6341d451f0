import random

import pytest

from tests.support.spaces import space_of

CONDITIONAL = """
parameters:
  momentum: {min: 0.8, max: 0.99, when: optimizer == "sgd"}
  lr:
    cases:
      - {when: optimizer == "sgd", min: 1e-2, max: 0.5, log: true}
      - {min: 1e-4, max: 1e-3, log: true, start: 3e-4}
  optimizer: {values: [adamw, SGD, muon], start: adamw}
  model: [vit, resnet18]
  depth: {min: 2, max: 4}
  width: [8, 16]
  mlp_ratio: {min: 1, max: 2, q: 0.5}
"""


def draws(space, **options):
    rng = random.Random(0)
    return [space.sample(rng, **options).params for _ in range(600)]


def test_conditions_and_owners_decide_what_a_trial_has(tmp_path):
    for params in draws(space_of(CONDITIONAL, tmp_path)):
        is_sgd = params["optimizer"] == "sgd"
        assert ("momentum" in params) == is_sgd
        assert 1e-2 <= params["lr"] <= 0.5 if is_sgd else 1e-4 <= params["lr"] <= 1e-3
        assert ("depth" in params, "width" in params) == (params["model"] == "vit", params["model"] != "vit")


def test_ranges_include_both_bounds_in_the_declared_type(tmp_path):
    drawn = [params for params in draws(space_of(CONDITIONAL, tmp_path)) if params["model"] == "vit"]
    assert {repr(params["depth"]) for params in drawn} == {"2", "3", "4"}
    assert {repr(params["mlp_ratio"]) for params in drawn} == {"1.0", "1.5", "2.0"}


def test_a_log_range_spends_as_much_on_each_decade(tmp_path):
    drawn = draws(space_of("parameters: {lr: {min: 1e-4, max: 1e-1, log: true}}", tmp_path))
    assert sum(params["lr"] < 1e-3 for params in drawn) / len(drawn) == pytest.approx(1 / 3, abs=0.06)


def test_start_values_fix_their_parameters_only(tmp_path):
    drawn = draws(space_of(CONDITIONAL, tmp_path), start=True)
    assert {(params["optimizer"], params["lr"]) for params in drawn} == {("adamw", 3e-4)}
    assert {params["model"] for params in drawn} == {"vit", "resnet18"}


def test_a_models_own_rules_and_the_constraints_rule_points_out(tmp_path):
    text = (
        "parameters: {dim: [6, 8], heads: [2, 3], patch_size: [5, 7], depth: [1, 2]}\nconstraints: [dim * depth < 16]"
    )
    space = space_of(text, tmp_path)
    valid = [tuple(point.params.values()) for point in space.points() if space.rejection(point.config) is None]
    assert valid == [(6, 2, 7, 1), (6, 2, 7, 2), (6, 3, 7, 1), (6, 3, 7, 2), (8, 2, 7, 1)]


def test_a_constraint_binds_only_the_trials_that_have_its_parameters(tmp_path):
    space = space_of("parameters: {model: [vit, vgg11], depth: [1, 5]}\nconstraints: [depth < 3]", tmp_path)
    valid = [point.params for point in space.points() if space.rejection(point.config) is None]
    assert valid == [{"model": "vit", "depth": 1}, {"model": "vgg11"}]


def test_a_layer_list_is_one_value_and_a_list_of_them_a_choice(tmp_path):
    assert space_of("parameters: {model: resnet, layers: [1, 2]}", tmp_path).size == 1
    assert space_of("parameters: {model: resnet, layers: [[1, 2], [2, 2], [3]]}", tmp_path).size == 3


def test_a_sweep_keeps_the_defaults_that_it_began_with(tmp_path):
    space = space_of("parameters: {depth: 1}", tmp_path).with_defaults({"training": {"batch_size": 7}})
    assert (space.complete({})["batch_size"], space.complete({})["epochs"]) == (7, 10)
