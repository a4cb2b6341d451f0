import re
from pathlib import Path

import numpy as np
import pytest

from hpo.config.document import MAX_BYTES, document_of, read_document
from hpo.core.errors import InputError

CLEAN = "budget:\n  trials: 3\nparameters:\n  lr: [1e-4, 1E-3]\n"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def read(tmp_path, content):
    (file := tmp_path / "sweep.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_document(file)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# Title\n\n---\n{CLEAN}\n",
    ],
    ids=["clean", "crlf", "byte-order mark", "utf-16", "comment"],
)
def test_files_as_editors_save_them_read_alike(tmp_path, content):
    assert read(tmp_path, content).data == {"budget": {"trials": 3}, "parameters": {"lr": [0.0001, 0.001]}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:\n  b: 1\n  b: 2\n", r"sweep.yaml:3: a.b: duplicate key, first given at .*sweep.yaml:2"),
        ("a:\n\tb: 1\n", "sweep.yaml:2: .*Indent with spaces"),
        ("a: [1, 2\nb: 3\n", "sweep.yaml:2: this is not valid YAML"),
        ("a: 1\nb:\xa02\nc: 3\n", "Line 2 has a no-break space"),
        ("```yaml\na: 1\n```\n", "sweep.yaml:1: .*Remove the ``` lines"),
        ("", "a YAML mapping"),
        ("- 1\n", "a YAML mapping"),
        (b"name: caf\xe9\n", "not YAML in UTF-8"),
        ("a: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("#" * (MAX_BYTES + 1), "larger than 100,000 bytes"),
        (BOMB, "expands to more than 20,000 values"),
        ("a: &a [*a]\n", "20 levels"),
        ("a: " + "[" * 5000, "20 levels"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_an_override_is_yaml_and_takes_the_blame_for_its_key(tmp_path):
    document = read(tmp_path, CLEAN)
    for assignment in ("budget.trials=40", "search.seed=1", "parameters.lr={min: 1e-3, max: 1}"):
        document.override(assignment)
    assert document.data == {
        "budget": {"trials": 40},
        "search": {"seed": 1},
        "parameters": {"lr": {"min": 1e-3, "max": 1}},
    }
    assert str(document.error(("budget", "trials"), "no")) == "--set budget.trials=40: budget.trials: no"


@pytest.mark.parametrize(("assignment", "message"), [("budget", "KEY=VALUE"), ("budget.trials.x=1", "has no keys")])
def test_a_malformed_override_is_refused(tmp_path, assignment, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLEAN).override(assignment)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ({32, 64}, "type set"),
        (np.float32, "a name as text"),
        (lambda: 1, "top level of a file"),
    ],
)
def test_an_object_without_meaning_is_refused_with_its_key_and_hpos_spelling(value, advice):
    with pytest.raises(InputError, match=rf"^sweep: parameters\.x: .*{re.escape(advice)}"):
        document_of({"parameters": {"x": value}})


def test_objects_are_found_at_any_depth_and_those_with_a_meaning_are_converted(tmp_path):
    with pytest.raises(InputError, match=r"parameters\.x\.value\.1: An object of type object"):
        document_of({"parameters": {"x": {"value": np.array([1, object()])}}})
    assert document_of({"a": (np.float32(0.5), np.arange(2), Path("b"))}).data == {"a": [0.5, [0, 1], "b"]}
    assert read(tmp_path, "name: 2024-05-06\n").data == {"name": "2024-05-06"}
