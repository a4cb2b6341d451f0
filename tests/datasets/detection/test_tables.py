import json

import pytest

from hpo.core.errors import InputError
from tests.support.layouts import ROWS, each_reading, in_splits, lines, read, write

TRAIN = in_splits("train")
SEVERAL = {"train:fox": 2, "train:owl": 3, "train:fox+wet": 2, "train:owl+wet": 1}


def wet(n):
    return n % 3 == 0


def records(make):
    return json.dumps([make(n, kind) for n, kind in ROWS], indent=1)


def labelling_task(n, kind):
    result = [{"value": {"choices": [kind]}, "from_name": "animal", "type": "choices"}]
    annotation = {"id": n + 50, "completed_by": n // 4, "result": result, "was_cancelled": False}
    return {"id": n + 20, "annotations": [annotation], "data": {"image": f"/data/upload/1/0a1b2c3d-a{n}.png"}}


COCO = {
    "images": [{"id": n, "file_name": f"a{n}.png", "width": 12} for n, _ in ROWS],
    "annotations": [{"id": n, "image_id": n, "category_id": n % 2} for n, _ in ROWS],
    "categories": [{"id": 0, "name": "fox"}, {"id": 1, "name": "owl"}],
}
TABLES = {
    "ids": ("l.csv", lines("Id,Breed", "a{n},{kind}")),
    "an index column": ("l.csv", lines(",name,animal", "{n},a{n}.png,{kind}")),
    "an unnamed path column": ("l.csv", lines(",animal", "a{n}.png,{kind}")),
    "no header": ("l.csv", lines("", "img/a{n}.png,{kind}")),
    "another extension": ("l.tsv", lines("scan\tfinding", "A{n}.JPG\t{kind}")),
    "another machine's paths": ("l.csv", lines("source,y", "C:\\Users\\me\\pics\\a{n}.png,{kind}")),
    "addresses": ("l.csv", lines("link,y", "https://example.org/b/a{n}.png?size=2,{kind}")),
    "a class's number and name": ("l.csv", lines("x,code,name", lambda n, kind: f"a{n},{n % 2},{kind}")),
    "a label among other columns": ("l.csv", lines("x,site,label", lambda n, kind: f"a{n},{n // 4},{kind}")),
    "folds and annotators": ("l.csv", lines("x,kfold,annotator,y", lambda n, kind: f"a{n},{n // 4},{n % 3},{kind}")),
    "a class called group": ("l.csv", lines("x,group", "a{n},{kind}")),
    "names beside the usual numbers": ("l.csv", lines("x,Label,Name", lambda n, kind: f"a{n},{n % 2},{kind}")),
    "one-hot": ("l.csv", lines("x,fox,owl,Unlabeled", lambda n, kind: f"a{n},{1.0 - n % 2},{float(n % 2)},0")),
    "a list": ("l.txt", lines("", "img/a{n}.png {kind}")),
    "a list with the label first": ("l.txt", lines("", "{kind} img/a{n}.png")),
    "a list with comments": ("l.txt", lines("# name, class", "a{n} {kind}")),
    "a list with a header": ("l.txt", lines("image class", "a{n}.png   {kind}")),
    "a list of flags": (
        "l.txt",
        lines("image fox owl", lambda n, kind: f"a{n}.png {1 - 2 * (n % 2)} {2 * (n % 2) - 1}"),
    ),
    "JSON records": ("l.json", records(lambda n, kind: {"file": f"a{n}.png", "meta": {"y": kind}})),
    "JSON pairs": ("l.json", json.dumps({"version": 1, "labels": [[f"a{n}.png", kind] for n, kind in ROWS]})),
    "JSON by image": ("l.json", json.dumps({f"a{n}.png": kind for n, kind in ROWS})),
    "JSON without spaces": ("l.json", json.dumps({f"a{n}.png": kind for n, kind in ROWS}, separators=(",", ":"))),
    "JSON by class": (
        "l.json",
        json.dumps({k: [f"img/a{n}" for n, kind in ROWS if kind == k] for k in ("fox", "owl")}),
    ),
    "JSON Lines": ("l.jsonl", lines("", lambda n, kind: json.dumps({"file_name": f"a{n}.png", "text": kind}))),
    "JSON Lines named .json": ("l.json", lines("", lambda n, kind: json.dumps({"x": f"a{n}.png", "y": kind}))),
    "COCO": ("l.json", json.dumps(COCO)),
    "Label Studio's JSON": ("l.json", records(labelling_task)),
    "a table in a folder of its own": ("meta/l.csv", lines("x,y", "a{n},{kind}")),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_same_from_its_folder_and_from_itself(name, tmp_path):
    file, text = TABLES[name]
    root = write(tmp_path / "set", "img/a{n}.png", **{file: text, "README.txt": "a1.png is nice", "info.json": "{}"})
    assert read(root) == read(root / file) == (TRAIN, "")


AS_SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last line end": str.rstrip,
    "trailing spaces": lambda text: text.replace("\n", " \n"),
}
AS_SAVED_BY_A_SPREADSHEET = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "padding": lambda text: text.replace(",", " , "),
    "title": lambda text: "Animals of 2024,\n,\n" + text,
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "quotes": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
}


@pytest.mark.parametrize("name", ["ids", "no header", "one-hot", "a list", "a list of flags", "JSON Lines", "COCO"])
def test_a_table_reads_the_same_however_it_was_saved(name, tmp_path):
    file, text = TABLES[name]
    write(tmp_path, "img/a{n}.png")
    ways = AS_SAVED | (AS_SAVED_BY_A_SPREADSHEET if file.endswith("csv") else {})
    found = {way: read(write(tmp_path, **{file: save(text)}))[0] for way, save in ways.items()}
    assert found == dict.fromkeys(ways, TRAIN)


def test_names_with_spaces_in_a_list_and_numbers_that_lost_their_zeros(tmp_path):
    assert (
        read(write(tmp_path / "a", "my pics/a {n}.png", **{"l.txt": lines("", "my pics/a {n}.png {kind}")}))[0] == TRAIN
    )
    assert read(write(tmp_path / "b", "00{n}.png", **{"l.csv": lines("id,y", "{n},{kind}")}))[0] == TRAIN


def test_a_table_for_each_split_with_the_same_names_in_each_folder(tmp_path):
    tables = {"train.csv": lines("id,y", "{n},{kind}"), "valid.csv": lines("y,id", "{kind},{n}")}
    tables |= {"test.csv": lines("id", "{n}"), "sample_submission.csv": lines("id,y", "{n},{kind}")}
    found, warnings = read(write(tmp_path, "train/{n}.png", "valid/{n}.png", "test/{n}.png", **tables))
    assert found == in_splits("train", "val")
    assert warnings == f"8 image(s) in {tmp_path}/test have no labels, and are left out."


def test_lists_without_labels_divide_class_folders(tmp_path):
    lists = {
        f"meta/{name}.txt": lines("", "{kind}/{n}", rows) for name, rows in (("train", ROWS[:6]), ("test", ROWS[6:]))
    }
    found, _ = read(write(tmp_path, "images/{kind}/{n}.png", **lists))
    assert found == in_splits("train", each=3) | in_splits("test", each=1)


@pytest.mark.parametrize(
    ("header", "values", "held_out"),
    [
        ("is_valid", ("False", "True"), "val"),
        ("is_test", ("0", "1"), "test"),
        ("is_training_image", ("1", "0"), "test"),
        ("train", ("yes", "no"), "test"),
        ("Usage", ("Training", "PublicTest"), "test"),
        ("stage", ("TRAIN", "dev"), "val"),
    ],
)
def test_a_split_column_is_known_by_its_header_or_its_values(header, values, held_out, tmp_path):
    text = lines(f"x,y,{header}", lambda n, kind: f"{n}.png,{kind},{values[n >= 6]}")
    assert read(write(tmp_path, "{n}.png", **{"l.csv": text}))[0] == in_splits("train", each=3) | in_splits(
        held_out, each=1
    )


def test_a_competitions_public_test_set_is_for_validation(tmp_path):
    usage = ("Training", "Training", "PublicTest", "PrivateTest")
    write(tmp_path, "{n}.png", **{"l.csv": lines("x,label,Usage", lambda n, kind: f"{n},{kind},{usage[n // 2]}")})
    assert read(tmp_path)[0] == in_splits("train", each=2) | in_splits("val", "test", each=1)


def test_split_numbers_are_asked_about(tmp_path):
    write(tmp_path, "{n}.png", **{"l.csv": lines("x,y,split", lambda n, kind: f"{n},{kind},{(2, 2, 0, 1)[n // 2]}")})
    assert each_reading(tmp_path) == [in_splits("train", each=2) | in_splits("val", "test", each=1)] * 2 + [TRAIN]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("l.csv", lines("x,y", lambda n, kind: f"{n},{kind}{';wet' * wet(n)}")),
        ("l.csv", lines("x,y", lambda n, kind: f'{n},"{[kind, *["wet"] * wet(n)]}"')),
        ("l.csv", lines("x,fox,owl,wet", lambda n, kind: f"{n},{kind == 'fox'},{kind == 'owl'},{wet(n)}")),
        ("l.json", records(lambda n, kind: {"x": f"{n}.png", "y": [kind, *["wet"] * wet(n)]})),
    ],
)
def test_several_labels_for_an_image(file, text, tmp_path):
    assert read(write(tmp_path, "{n}.png", **{file: text}))[0] == SEVERAL


@pytest.mark.parametrize("separator", [", ", " "])
def test_a_comma_or_a_space_may_be_part_of_a_name_so_the_user_is_asked(separator, tmp_path):
    text = lines("x;tags", lambda n, kind: f"{n};{kind}{f'{separator}wet' * wet(n)}")
    several, single = each_reading(write(tmp_path, "{n}.png", **{"l.csv": text}))
    assert several == SEVERAL and f"train:fox{separator}wet" in single


def test_one_hot_columns_may_have_any_names(tmp_path):
    kinds = ("date", "scottish fold", "test_tube", "train")
    text = lines(f"x,{','.join(kinds)}", lambda n, kind: f"{n}," + ",".join(str(int(n % 4 == i)) for i in range(4)))
    assert read(write(tmp_path, "{n}.png", **{"l.csv": text}))[0] == in_splits("train", kinds=kinds, each=2)


def test_a_row_for_each_label_needs_only_the_key_that_its_error_names(tmp_path):
    text = lines("x,y", "{n},{kind}") + lines("", "{n},wet", ROWS[::3])
    with pytest.raises(InputError, match=r"set data\.multi_label to true"):
        read(write(tmp_path, "{n}.png", **{"l.csv": text}))
    assert read(tmp_path, "data.multi_label=true")[0] == SEVERAL


def test_words_of_one_class_are_not_labels_and_a_doubtful_case_is_offered(tmp_path):
    write(tmp_path, "{n}.png", **{"l.csv": lines("x,y", "{n},red {kind}")})
    assert read(tmp_path)[0] == in_splits("train", kinds=("red fox", "red owl"))
    write(tmp_path, **{"l.csv": lines("x,y", lambda n, kind: f"{n},{'wet ' * wet(n)}{kind}")})
    assert each_reading(tmp_path) == [SEVERAL, {"train:fox": 2, "train:owl": 3, "train:wet fox": 2, "train:wet owl": 1}]


def test_rows_and_images_that_are_left_out_are_counted(tmp_path):
    text = lines("x,y\ngone01,fox\ngone02,fox", lambda n, kind: f"a{n},{kind * (n < 6)}")
    found, warnings = read(write(tmp_path, "img/a{n}.png", **{"l.csv": text}))
    assert found == in_splits("train", each=3)
    for part in ("l.csv:2: 2 row(s) name no image", "'gone01'", "l.csv:10: 2 row(s) have no label", "2 image(s) in"):
        assert part in warnings


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_class(tmp_path):
    write(tmp_path, "fox/{n}.png", "owl/{n}.png", **{"l.csv": lines("x,y", "/old/{kind}/{n}.png,{kind}")})
    (tmp_path / "fox/0.png").unlink()
    assert read(tmp_path / "l.csv")[0] == {"train:fox": 3, "train:owl": 4}


def test_several_columns_tables_or_folders_are_offered(tmp_path):
    two_columns = lines("x,y,site", lambda n, kind: f"{n},{kind},{'ab'[n // 4]}")
    by_site = in_splits("train", kinds="ab")
    write(tmp_path / "columns", "zoo_images_part_1/{n}.png", "zoo_images_part_2/b{n}.png", **{"l.csv": two_columns})
    assert each_reading(tmp_path / "columns") == [TRAIN, by_site]
    tables = {"new.csv": lines("x,y", "{n},{kind}"), "old.csv": lines("x,y", lambda n, kind: f"{n},{'ab'[n // 4]}")}
    assert each_reading(write(tmp_path / "tables", "{n}.png", **tables)) == [TRAIN, by_site]
    write(tmp_path / "folders", "large/{n}.png", "small/{n}.png", **{"l.csv": tables["new.csv"]})
    assert each_reading(tmp_path / "folders/l.csv") == [TRAIN, TRAIN]
    assert each_reading(write(tmp_path / "both", "{kind}/{n}.png", **{"l.csv": tables["old.csv"]})) == [TRAIN, by_site]


def test_two_columns_of_flags_may_be_a_label_and_a_covariate(tmp_path):
    write(tmp_path, "{n}.png", **{"l.csv": lines("x,ill,old", lambda n, kind: f"{n},{n % 2},{n // 4}")})
    assert [set(each) for each in each_reading(tmp_path)] == [
        *[{"train:0", "train:1"}] * 2,
        {"train:", "train:ill", "train:old", "train:ill+old"},
    ]


def test_a_table_of_splits_alone_is_never_taken_for_labels_and_is_pointed_out(tmp_path):
    tables = {"l.csv": lines("x,y", "{n},{kind}"), "partition.txt": lines("", lambda n, kind: f"{n}.png {n // 6}")}
    found, warnings = read(write(tmp_path, "{n}.png", **tables))
    assert found == TRAIN and "partition.txt in" in warnings and "hpo cuts its own" in warnings


def test_tables_go_before_folders_of_patients_and_nan_is_no_label(tmp_path):
    rows = lines("", lambda n, kind: json.dumps({"x": f"p{n}/a.png", "y": kind if n < 6 else float("nan")}))
    assert read(write(tmp_path, "p{n}/a.png", **{"l.jsonl": rows}))[0] == in_splits("train", each=3)


def test_a_table_that_agrees_with_the_folders_counts_only_if_it_adds_splits(tmp_path):
    write(tmp_path, "{kind}/{n}.png", **{"l.csv": lines("x,y", lambda n, kind: f"{n}.png,{n % 2}")})
    assert read(tmp_path)[0] == TRAIN
    write(tmp_path, **{"l.csv": lines("x,y,set", lambda n, kind: f"{n}.png,{kind},{'test' if n > 3 else 'train'}")})
    assert read(tmp_path)[0] == in_splits("train", "test", each=2)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("l.csv", lines("x,weight", "{n}.png,{n}.5"), "weight.*data.columns.label=NAME"),
        ("l.csv", lines("x,y", "b{n}.png,{kind}"), "No column of .* names any of the 8 images|No classes were found"),
        ("l.csv", lines("x,y,is_valid", lambda n, kind: f"{n}.png,,{n > 5}"), "data.columns.label=NAME"),
        ("l.jsonl", '{"x": "0.png"}\n{"x": 1.png}\n', r"l\.jsonl:2: this is not valid JSON"),
        pytest.param("l.json", "[" * 100_000 + "]" * 100_000, "nests too deeply", id="deep JSON"),
        pytest.param("l.jsonl", "{}\n" + '{"a":' * 100_000 + "1" + "}" * 100_000, "nests too deeply", id="deep line"),
        pytest.param("l.json", f"[{'1' * 5000}]", "thousands of digits", id="a long number"),
    ],
)
def test_an_unusable_table_names_the_cause(file, text, message, tmp_path):
    write(tmp_path, "{n}.png", **{file: text})
    for path in (tmp_path, tmp_path / file):
        with pytest.raises(InputError, match=message):
            read(path)


@pytest.mark.parametrize(
    ("images", "file", "text", "split"),
    [
        (
            ("train/{kind}/images/{kind}_{n}.png", "val/images/val_{n}.png"),
            "val/val_annotations.txt",
            lines("", "val_{n}.png\t{kind}\t{n}\t0\t63\t63"),
            "val",
        ),
        (("train/{kind}/{n}.png", "test/{n}.png"), "Testing_set.csv", lines("id,y", "{n},{kind}"), "test"),
        (("{kind}/{n}.png", "test/b{n}.png"), "test_labels.csv", lines("path,y", "test/b{n}.png,{kind}"), "test"),
    ],
)
def test_a_table_labels_the_held_out_images_of_class_folders(images, file, text, split, tmp_path):
    assert read(write(tmp_path, *images, **{file: text})) == (in_splits("train", split), "")


@pytest.mark.parametrize(("file", "row"), [("test.csv", "b{n},fox"), ("results.csv", "b{n},{kind}")])
def test_placeholders_and_predictions_do_not_label_the_test_images_of_class_folders(file, row, tmp_path):
    found, warnings = read(write(tmp_path, "train/{kind}/{n}.png", "test/b{n}.png", **{file: lines("id,y", row)}))
    assert (found, warnings) == (TRAIN, f"8 image(s) in {tmp_path}/test have no labels, and are left out.")


def test_a_question_about_a_held_out_table_keeps_the_class_folders(tmp_path):
    text = lines("id,first,second", lambda n, kind: f"b{n},{kind},{('fox', 'owl')[n > 1]}")
    write(tmp_path, "train/{kind}/{n}.png", "test/b{n}.png", **{"test.csv": text})
    assert each_reading(tmp_path) == [in_splits("train", "test"), TRAIN | {"test:fox": 2, "test:owl": 6}]


@pytest.mark.parametrize(
    ("images", "other", "label", "fault"),
    [
        ("{n}.png", "patient_id", "", "is empty"),
        ("{n}.png", "site", "", "is empty"),
        ("{n}.png", "patient_id", "fox", "holds only 'fox'"),
        ("{kind}/{n}.png", "patient_id", "", "is empty"),
    ],
)
def test_no_other_column_stands_in_for_an_empty_label(images, other, label, fault, tmp_path):
    write(tmp_path, images, **{"l.csv": lines(f"filename,label,{other}", f"{images},{label},{{kind}}")})
    for path in (tmp_path, tmp_path / "l.csv"):
        with pytest.raises(InputError, match=f"The column 'label' of .*l.csv {fault}"):
            read(path)
        assert read(path, f"data.columns.label={other}")[0] == TRAIN


def test_patients_are_never_guessed_to_be_classes_and_class_folders_need_no_label(tmp_path):
    with pytest.raises(InputError, match=r"No column of .* two or more classes"):
        read(write(tmp_path / "a", "{n}.png", **{"l.csv": lines("x,dx,patient_id", "{n}.png,,{kind}")}))
    text = lines("x,label,patient_id", lambda n, kind: f"{kind}/{n}.png,,p{n // 2}")
    assert read(write(tmp_path / "b", "{kind}/{n}.png", **{"l.csv": text}))[0] == TRAIN


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("of_train", [0, 1])
def test_a_split_by_row_number_is_asked_about(of_train, has_labels, tmp_path):
    tables = {
        "images.txt": lines("", lambda n, kind: f"{n + 1} {kind}/a{n}.png"),
        "train_test_split.txt": lines("", lambda n, kind: f"{n + 1} {of_train ^ (n > 5)}"),
    }
    if has_labels:
        tables["image_class_labels.txt"] = lines("", lambda n, kind: f"{n + 1} {n % 2 + 1}")
    assert each_reading(write(tmp_path, "images/{kind}/a{n}.png", **tables)) == [
        in_splits("train", each=3) | in_splits("test", each=1),
        in_splits("train", each=1) | in_splits("test", each=3),
        TRAIN,
    ]


def test_splits_that_cannot_be_matched_to_a_named_table_are_pointed_out(tmp_path):
    tables = {"l.csv": lines("x,y", "{n}.png,{kind}"), "train_test_split.txt": lines("", lambda n, kind: f"{n // 6}")}
    assert "train_test_split.txt beside" in read(write(tmp_path, "{n}.png", **tables) / "l.csv")[1]
