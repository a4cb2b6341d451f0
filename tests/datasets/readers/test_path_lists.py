import pytest

from hpo.core.errors import InputError
from hpo.datasets.manifest import Manifest, ManifestEntry
from hpo.datasets.readers.path_lists import listed_rows

PATHS = ["my cat/a b.jpg", "my cat/2.jpg", "dog/é, 3.PNG"]


@pytest.fixture
def rows_in(tmp_path):
    manifest = Manifest(tmp_path / "photos", [ManifestEntry(path, ("x",)) for path in PATHS], [])

    def read(text):
        (file := tmp_path / "list.csv").write_text(text.replace("ROOT", str(manifest.root)), encoding="utf-8")
        rows, warnings = listed_rows(file, manifest)
        return rows.tolist(), warnings

    return read


@pytest.mark.parametrize(
    "text",
    [
        "my cat/a b.jpg\ndog/é, 3.PNG\n",
        "\ufeffTo leave out\r\n\r\n  ROOT/my cat/a b.jpg \r\nphotos\\dog\\e\u0301, 3.PNG",
        'path,label,copy_of\nROOT/my cat/a b.jpg,x,ROOT/my cat/2.jpg\n"ROOT/dog/é, 3.PNG",x,\n',
        'ROOT/my cat/a b.jpg,x,ROOT/my cat/2.jpg\n"ROOT/dog/é, 3.PNG",x,ROOT/my cat/2.jpg\n',
        "ROOT/my cat/a b.jpg;x;ROOT/my cat/2.jpg\nROOT/dog/é, 3.PNG;x;ROOT/my cat/2.jpg\n",
        "Suspects\n\nScore;Path\n0,9;my cat/a b.jpg\n;\n0,8;dog/é, 3.PNG\n",
    ],
    ids=["plain", "typed", "an audit", "rows of an audit", "those with semicolons", "from a spreadsheet"],
)
def test_every_way_to_save_a_list_names_the_same_images(rows_in, text):
    assert rows_in(text) == ([0, 2], [])


def test_unknown_paths_are_named(rows_in):
    assert rows_in("path,label\n") == rows_in("") == ([], [])
    assert "1 path(s)" in rows_in("my cat/2.jpg\ngone.jpg")[1][0]
    for text in ("gone.jpg", "2\n3\n"):
        with pytest.raises(InputError, match="None of the paths"):
            rows_in(text)
