import pyarrow
import pytest
from pyarrow import parquet

from hpo.core.errors import InputError
from hpo.datasets import allowance
from hpo.datasets.containers.unpacking import unpacked
from hpo.datasets.readers.sheets import as_csv

VALUE = b"a" * 100_000
BOMBS = {
    "compressed": ([VALUE] * 20, {"use_dictionary": False}),
    "one value in every row": ([VALUE] * 20, {}),
    "in a struct": ([{"bytes": VALUE, "path": None}] * 20, {}),
    "a view": (pyarrow.array([VALUE] * 20, pyarrow.binary_view()), {}),
    "a shared prefix": ([VALUE] * 20, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    "in a list": ([[VALUE.decode()] * 20], {}),
    "of a fixed size": (pyarrow.array([VALUE] * 20, pyarrow.binary(len(VALUE))), {}),
    "empty rows": (pyarrow.nulls(200_000, pyarrow.binary()), {}),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_parquet_bomb_is_refused_before_any_row_is_read(kind, tmp_path, monkeypatch):
    column, options = BOMBS[kind]
    parquet.write_table(pyarrow.table({"image": column}), file := tmp_path / "a.parquet", compression="zstd", **options)
    monkeypatch.setattr(allowance, "_ANY_RATIO_UP_TO_BYTES", 2_100_000)
    allowance.Allowance(file).take_parquet()

    monkeypatch.setattr(allowance, "_ANY_RATIO_UP_TO_BYTES", 1_000_000)
    monkeypatch.setattr("hpo.datasets.containers.packed_files.with_class_names", None)
    with pytest.raises(InputError, match="unpacks to more than 1MB"):
        as_csv(unpacked(file), None)
