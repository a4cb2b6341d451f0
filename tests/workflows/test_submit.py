"""What is refused before a cluster is asked. test_service.py has the rest."""

from pathlib import Path

import pytest

from hpo.core.errors import InputError
from hpo.workflows.submit import submit
from tests.support.processes import free_port


@pytest.mark.parametrize(
    ("address", "output", "overrides", "message"),
    [
        ("127.0.0.1:{port}", None, [], "give the URL of Ray's dashboard"),
        ("http://127.0.0.1:{port}", Path("runs"), [], "give its absolute path"),
        ("http://127.0.0.1:{port}", None, ["budget.trails=3"], "Did you mean 'trials'"),
        ("http://127.0.0.1:{port}", None, ["tracking.uri=http://me:hunter2@127.0.0.1"], "A password in --set"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, address, output, overrides, message):
    (file := tmp_path / "sweep.yaml").write_text("data: {dataset: mnist}\nparameters: {model: vit}\n")
    with pytest.raises(InputError, match=message) as error:
        submit(file, address.format(port=free_port()), output, overrides, {})
    assert "hunter2" not in str(error.value)
