import sys
import traceback

import pytest

from hpo.models import builders
from hpo.models.card import ModelAssets
from hpo.user_code.source_code import SourceCode
from hpo.vision.model_factory import read_builders
from tests.support.builders import NETS


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def assets(source):
    return ModelAssets(dict.fromkeys(("nets.py:build", "nets.py:Net"), SourceCode({"nets.py": source.encode()})))


def test_a_class_gets_only_what_its_signature_names():
    source = "import torch\nclass Net(torch.nn.Module):\n  def __init__(self, lr, width: int, **rest):\n"
    source += "    super().__init__()\n    self.given = lr, width, rest"
    assert builders.build("nets.py:Net", assets(source), {"lr": 0.1, "width": 3, "epochs": 9}).given == (0.1, 3, {})


def test_a_builder_in_a_package(tmp_path):
    (tmp_path / "hpo_test_lab").mkdir()
    (tmp_path / "hpo_test_lab/nets.py").write_text(NETS)
    arguments = {"channels": 1, "num_classes": 3, "hidden": 5}
    network = builders.build("hpo_test_lab.nets:build", read_builders(["hpo_test_lab.nets:build"], tmp_path), arguments)
    assert network[-1].weight.shape == (3, 5)


def test_a_failing_builder_shows_its_own_line_where_the_file_is_absent():
    with pytest.raises(ZeroDivisionError) as caught:
        builders.build("nets.py:build", assets("def build():\n    return 17 / 0\n"), {})
    assert "return 17 / 0" in "".join(traceback.format_exception(caught.value))
    with pytest.raises(TypeError, match=r"returned NoneType; it must return a torch\.nn\.Module"):
        builders.build("nets.py:build", assets("def build(): ..."), {})
