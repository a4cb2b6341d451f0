import pytest

from hpo.core.errors import InputError
from hpo.datasets.manifest import ManifestEntry
from hpo.datasets.readers.files import list_images
from hpo.datasets.source import Source

CLEAN = "path,label,split,group\nimg/a.png,007,train,p1\nimg/b.png,NA,val,p2\nimg/é.png,1.0,test,p3\n"
ENTRIES = [ManifestEntry("img/a.png", ("007",), "train", "p1"), ManifestEntry("img/b.png", ("NA",), "val", "p2")]
ENTRIES.append(ManifestEntry("img/é.png", ("1.0",), "test", "p3"))
HEADER, BODY = CLEAN.split("\n", 1)
AS_SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "padding": CLEAN.replace(",", " , "),
    "quoted, with semicolons": "".join('"' + line.replace(",", '";"') + '"\n' for line in CLEAN.splitlines()),
    "other headers": "File Name,CLASS,Set,Patient_ID\n" + BODY,
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": 'Labels, "spring 2024,,\n\n' + CLEAN,
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "index column": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "a wrapped header": HEADER + ',"Seen\nby"\n' + BODY,
    "two files joined": CLEAN + CLEAN,
    "split spellings": CLEAN.replace("train", "Training").replace("val", "VALID"),
    "a file name beside the path": HEADER + ",filename\n" + BODY.replace("\n", ",x.png\n"),
}


def listed(tmp_path, text, label=None, **columns):
    (tmp_path / "img").mkdir()
    for name in ("img/a.png", "img/b.png", "img/é.png", "a.png", "b.png", "c.png", "a,b.png"):
        (tmp_path / name).touch()
    (file := tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return list_images(file, Source(columns=columns, label_columns=[label] if label else []))


def read(tmp_path, text, **columns):
    return listed(tmp_path, text, **columns).entries


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    assert read(tmp_path, AS_SAVED[form]) == ENTRIES


def test_split_and_group_are_optional_and_cells_may_hold_the_separator(tmp_path):
    assert read(tmp_path, 'label,path\n"cat, big","a,b.png"\n') == [ManifestEntry("a,b.png", ("cat, big",))]


def test_columns_can_be_named(tmp_path):
    entries = read(tmp_path, "Scan,label,Finding,Site\na.png,x,ill,7\n", path="scan", label="finding", group="Site")
    assert entries == [ManifestEntry("a.png", ("ill",), group="7")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat\n", "no header that names a 'path' and a 'label'"),
        ("path,label\n", "a header but no rows"),
        ("path,label\n\na.png,\n", "csv:3: the label is empty"),
        ("path,label\na.png,cat,big\n", "csv:2: there are more cells than headers"),
        ("path,label,split\na.png,cat,dev\n", "csv:2: the split is 'dev'"),
        ("path,label\na.png,cat\na.png,dog\n", "csv:3: .*csv:2 says otherwise about a.png"),
        ("file,image,label\na,b,c\n", "both 'file' and 'image' could be the path"),
        ('path,label,note\na.png,cat,"5 inch\nb.png,dog,\n', "csv:2: .* quote"),
        ('path,label\na.png,"cat\nb.png,dog"\n', "csv:2: the label runs over several lines"),
        (CLEAN.encode("cp1252"), "not UTF-8 text. Save it as 'CSV UTF-8'"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_line_and_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_named_column_must_exist(tmp_path):
    with pytest.raises(InputError, match="no column 'ward'"):
        read(tmp_path, CLEAN, group="ward")


def test_spaces_that_look_alike_make_one_class_and_one_group(tmp_path):
    entries = read(tmp_path, "path,label,group\na.png,red fox,den 1\nb.png,red\xa0fox,den  1\n")
    assert {(*entry.labels, entry.group) for entry in entries} == {("red fox", "den 1")}


def test_rows_without_a_group_are_pointed_out(tmp_path):
    assert listed(tmp_path, "path,label,patient\na.png,ill,7\nb.png,ill,\nc.png,well,\n").warnings == [
        f"{tmp_path}/labels.csv:3: 2 row(s) have no group, so each may land in any split.",
        f"1 image(s) in {tmp_path} have no labels, and are left out.",
    ]
