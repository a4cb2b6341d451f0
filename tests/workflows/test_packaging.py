from pathlib import Path

import pytest

from hpo.core.errors import InputError
from hpo.sweep.plan import read_sweep
from hpo.workflows.packaging import pack


def packed(folder, files, model, data="{dataset: mnist}"):
    files = {"sweeps/s.yaml": f"data: {data}\nparameters:\n  model: {model}\n", **files}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    contents, sweep_file = pack(folder / "sweeps/s.yaml", *read_sweep(folder / "sweeps/s.yaml", ()))
    assert contents[sweep_file] == files["sweeps/s.yaml"].encode()
    return set(map(str, contents))


def test_a_builder_takes_along_what_it_imports_and_nothing_else(tmp_path):
    files = {
        "sweeps/nets.py": "import torch\nfrom parts.blocks import Block\nraise SystemExit",
        "sweeps/parts/__init__.py": "",
        "sweeps/parts/blocks.py": "from . import norms",
        "sweeps/parts/norms.py": "",
        "sweeps/unused.py": "",
        "sweeps/.env": "SECRET=1",
    }
    expected = {"s.yaml", "nets.py", "parts/__init__.py", "parts/blocks.py", "parts/norms.py"}
    assert packed(tmp_path, files, "[vit, 'nets.py:build']") == expected


def test_a_builder_in_another_folder_keeps_its_place(tmp_path):
    files = {"my models/nets.py": "import blocks", "my models/blocks.py": ""}
    assert packed(tmp_path, files, "../my models/nets.py:build") == {"sweeps/s.yaml", "my models/nets.py", "blocks.py"}


def test_a_module_goes_along_only_if_it_lies_beside_the_sweep_file(tmp_path):
    models = "['local:build', 'torchvision.models:resnet18', '/on/the/head.py:build']"
    assert packed(tmp_path, {"sweeps/local.py": ""}, models) == {"s.yaml", "local.py"}


def test_a_missing_builder_and_relative_images_are_refused(tmp_path):
    with pytest.raises(InputError, match=rf"s.yaml:3.*There is no {Path(tmp_path, 'sweeps/nets.py')}"):
        packed(tmp_path, {}, "nets.py:build")
    with pytest.raises(InputError, match=r"s.yaml:1.*absolute path on the head"):
        packed(tmp_path, {}, "vit", "{path: photos}")


def test_a_function_and_a_sampler_go_along_with_their_imports(tmp_path):
    sweep = "train: train.py:run\nmetric: {name: loss, mode: min}\nsearch: {sampler: 'own.py:make'}\nparameters: {}\n"
    for name, text in {
        "s.yaml": sweep,
        "train.py": "import nets",
        "nets.py": "",
        "own.py": "",
        "unused.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    contents, _ = pack(tmp_path / "s.yaml", *read_sweep(tmp_path / "s.yaml", ()))
    assert set(map(str, contents)) == {"s.yaml", "train.py", "nets.py", "own.py"}
