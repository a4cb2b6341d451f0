import time

import pytest

from hpo.core.errors import InputError
from tests.support import spaces
from tests.support.spaces import space_of


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("dept: 3", "3: parameters.dept: unknown parameter. Did you mean 'depth'"),
        ("learning_rate: 0.1", "3: .*Did you mean 'lr'"),
        ("momentum: 0.9", "3: .*a setting of sgd, rmsprop, muon, and the sweep uses only vit, adamw"),
        ("model: resnet19", "3: parameters.model: .*Did you mean 'resnet1"),
        ("optimizer: adamww", "3: .*Did you mean 'adamw'"),
        ("depth: {min: 6, max: 2}", r"3: parameters.depth: min \(6\) is above max \(2\). Swap them"),
        ("lr: {min: 0, max: 1, log: true}", "3: parameters.lr.min: A log range starts above 0"),
        ("lr: {min: 1e-3}", "Add `max`"),
        ("lr: {min: 1e-3, mx: 1}", "Did you mean 'max'"),
        ("lr: {min: 0.1, max: 1, start: 2}", "2 is outside 0.1 to 1"),
        ("lr: {min: 0.1, max: 1, q: 0}", "larger than 0"),
        ("lr: []", "at least one value"),
        ("lr: .nan", "not a number"),
        ("depth: 2.5", "not a whole number"),
        ("dropout: [0.1, 1.5]", "1.5 is not a number from 0 to 0.99"),
        ("norm: {min: 0, max: 1}", "A range needs numbers"),
        ("channels: 3", "Move it to `data`"),
        ("patch_size: [5, 6]", r"3: parameters.patch_size: The space has no valid point: .*must tile the 28 px image"),
        ("dim: 50\n  heads: [3, 4]", "4: parameters.heads: The space has no valid point: .*must divide dim"),
        ("dim: 64\nconstraints: [num_parameters < 10]", r"4: constraints: .*no valid point.*\(num_parameters was "),
        ("dim: {values: [9, 8], start: 9}\n  heads: 4", "`start` values are not valid together"),
        ("lr: {min: 0.1, max: 1}\nsearch: {sampler: grid}", "3: .*A grid cannot cover a continuous range"),
        ("dim: {value: 8, when: depth > 1}\n  depth: {value: 2, when: dim > 1}", "go in a circle"),
        ("lr: {cases: [{value: 1}, {value: 2}]}", "hides the later ones"),
        ("lr: {value: 1, when: optimizer == sgd}", 'Text needs quotes: "sgd"'),
        ("lr: {value: 1, when: optimizer == 'sdg'}", "optimizer is never 'sdg'"),
        ("mlp_dim: 8\n  mlp_ratio: 2", "takes the place of mlp_ratio"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_parameter_names_file_line_key_and_fix(tmp_path, entry, message):
    with pytest.raises(InputError, match=f"sweep.yaml:.*{message}"):
        space_of(f"parameters:\n  {entry}\n", tmp_path)


@pytest.mark.parametrize("written", ["1e-4", "'1e-4'", "1.0e-4", "1E-4", "0.0001", "{value: 1e-4}", "[1e-4, '1e-4']"])
def test_scientific_notation_is_a_number_everywhere(tmp_path, written):
    space = space_of(f"parameters:\n  lr: {written}\nconstraints: [lr == 1e-4]", tmp_path)
    assert [point.params for point in space.points()] == [{"lr": 0.0001}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parameters: {model: resnet, layers: [1000000000]}", "layers adds up to 1,000,000,000 blocks"),
        (f"parameters: {{model: resnet, layers: {[1] * 5001}}}", "layers has 5,001 entries"),
        (f"parameters: {{model: vgg, layers: {[1] * 5001}}}", "layers has 5,001 entries"),
        ("parameters: {model: vgg, layers: [1000000000, 1000000000]}", "over 1,000T parameters"),
        ("parameters: {dim: 1e6}", "would have 48T parameters, and a built-in model may have 20G"),
        ("parameters: {mlp_ratio: 1e299}", "over 1,000T parameters"),
        ("parameters: {dim: {min: 1, max: 1e30}}", r"dim.max: From 1 to 1e\+30 is over 1e\+15 steps of 1. Lower `max`"),
        (f"parameters: {{dim: 8}}\nconstraints: ['{'-' * 490}dim > 0']", "nests more than 250 operations"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_past_a_limit_is_refused_in_a_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        space_of(text, tmp_path)
    assert len(str(refusal.value)) < 400


def test_the_search_for_a_valid_point_gives_up_after_seconds(tmp_path, clock, monkeypatch):
    size_of = spaces.size_of
    monkeypatch.setattr(spaces, "size_of", lambda card: time.sleep(0.05) or size_of(card))  # As a builder takes.
    with pytest.raises(InputError, match=r"no valid point, as far as \d+ tries in 8 s can tell.*num_parameters was"):
        space_of("parameters: {mlp_dim: {min: 1, max: 46000}}\nconstraints: [num_parameters < 10]", tmp_path)
