"""A reading explains all the evidence, or `init` asks."""

import pandas
import pytest

from tests.support.layouts import ROWS, each_reading, in_splits, lines, read, write

BOTH = {"train:fox": 3, "train:owl": 3, "test:fox": 1, "test:owl": 1}


def split_of(n):
    return "test" if n > 5 else "train"


def test_twins_are_left_out_if_they_are_masks_and_asked_about_if_not(tmp_path):
    for name, mask in (("a", "{kind}/raw/{n}.png"), ("b", "{kind}/outline/{n}.png")):
        counts, warnings = read(write(tmp_path / name, "{kind}/raw/{n}.jpg", masks=[mask]))
        assert counts == in_splits("train") and "masks" in warnings
    twins = write(tmp_path / "c", "{kind}/{n}.jpg", "{kind}/{n}.tif")
    assert each_reading(twins) == [in_splits("train"), in_splits("train"), in_splits("train", each=8)]


def test_a_table_may_label_folders_whose_images_are_then_a_group(tmp_path):
    views = (f"{site}/{site}{{n}}/{view}.png" for site in ("arm", "leg") for view in "ab")
    rows = lines("visit,finding", "set/arm/arm{n}/,{kind}") + lines("", "set/leg/leg{n}/,{kind}")
    root = write(tmp_path, *views, **{"visits.csv": rows})
    assert each_reading(root) == [in_splits("train", kinds=("arm", "leg"), each=16), in_splits("train", each=16)]


def test_a_table_that_matches_nothing_is_asked_about_where_it_could_matter(tmp_path):
    sided = write(
        tmp_path / "a", "{n}_left.jpg", "{n}_right.jpg", **{"study.csv": lines("record,finding", "R{n}7,{kind}")}
    )
    assert each_reading(sided) == [in_splits("train", kinds=("left", "right"), each=8)]
    indices = write(tmp_path / "b", "{kind}/a{n}.jpg", **{"train_idx.txt": "0\n1\n2\n3\n4\n5\n"})
    assert each_reading(indices) == [in_splits("train")]
    assert read(write(tmp_path / "c", "{kind}/a{n}.jpg", **{"sizes.csv": lines("", "{n}0,{n}1")}))[0] == in_splits(
        "train"
    )


@pytest.mark.parametrize(
    "texts",
    [
        {
            "images.txt": lines("", "1{n} a{n}.jpg"),
            "image_class_labels.txt": lines("", "1{n} {kind}", ROWS[::-1]),
            "train_test_split.txt": lines("", lambda n, kind: f"1{n} {split_of(n)}"),
            "boxes.txt": lines("", "1{n} 1 2 3 4"),
        },
        {
            "files.csv": lines("Record ID,file", "r{n},pics/a{n}.jpg"),
            "findings.csv": "Findings\n\n"
            + lines("species;record id;set", lambda n, kind: f"{kind};R{n};{split_of(n)}"),
        },
        {"all.csv": lines("image,label", "a{n}.jpg,{kind}"), "test_list.txt": "a6.jpg\na7.jpg\n"},
        {"list.txt": lines("image      label  split", lambda n, kind: f"a{n}.jpg     {kind}    {split_of(n)}")},
        {"list.txt": lines("", lambda n, kind: f"a{n}.jpg {kind} {split_of(n)}")},
    ],
    ids=["by row numbers", "by a header", "a list of one split", "lined up", "single spaces"],
)
def test_labels_and_splits_are_found_in_other_tables_and_other_columns(texts, tmp_path):
    assert read(write(tmp_path, "pics/a{n}.jpg", **texts))[0] == BOTH


def test_lined_up_columns_keep_the_spaces_inside_a_label(tmp_path):
    text = lines(
        "file      label       observer", lambda n, kind: f"a{n}.jpg    {'red fox' if kind == 'fox' else 'owl':11} k{n}"
    )
    assert read(write(tmp_path, "a{n}.jpg", **{"list.txt": text}))[0] == in_splits("train", kinds=("red fox", "owl"))


def test_a_workbook_and_a_parquet_table_are_read_as_a_csv_file_is(tmp_path):
    frame = pandas.DataFrame({"Image": [n for n, _ in ROWS], "Label": [kind for _, kind in ROWS]})
    for name in "abcd":
        write(tmp_path / name, "pics/{n}.jpg")
    frame.assign(split=frame["Image"].map(split_of)).to_parquet(tmp_path / "a/labels.parquet")
    with pandas.ExcelWriter(tmp_path / "b/labels.xlsx") as book:
        pandas.DataFrame([["Our survey"]]).to_excel(book, header=False, index=False)
        frame.assign(split=frame["Image"].map(split_of)).to_excel(book, startrow=2, startcol=1, index=False)
    for name, sheets in (("c", ("Train", "Test")), ("d", ("first", "second"))):
        with pandas.ExcelWriter(tmp_path / name / "labels.xlsx") as book:
            frame[:6].to_excel(book, sheet_name=sheets[0], index=False)
            frame[6:].to_excel(book, sheet_name=sheets[1], index=False)
    assert [read(tmp_path / name)[0] for name in "abc"] == [BOTH] * 3
    assert each_reading(tmp_path / "d") == [in_splits("train", each=3), in_splits("train", each=1)]


def test_a_separator_inside_labels_that_another_one_joins_is_asked_about(tmp_path):
    cells = ["Cough; dry, Fever", "Fever, Rash", "Cough; dry", "Rash, Cough; dry"]
    write(tmp_path, "{n}.jpg", **{"a.csv": lines("file,label", lambda n, kind: f'{n}.jpg,"{cells[n % 4]}"')})
    assert "train:Cough; dry+Fever" in each_reading(tmp_path)[0]


def test_a_folder_with_its_parent_and_the_lowest_folders_are_among_the_readings(tmp_path):
    two_levels = write(tmp_path / "a", "{kind}/age1/{n}.png", "{kind}/age2/{n}.png")
    assert in_splits("train", kinds=[f"{k}/age{age}" for k in ("fox", "owl") for age in "12"]) in each_reading(
        two_levels
    )
    uneven = write(tmp_path / "b", "wild/{kind}/{n}.png", "cow/{n}.png")
    assert each_reading(uneven)[1] == in_splits("train") | {"train:cow": 8}


def test_a_list_of_all_images_does_not_displace_the_test_list_beside_the_chosen_one(tmp_path):
    rows = {"all": ROWS, "trainval": ROWS[:6], "test": ROWS[6:]}
    write(tmp_path, "pics/a{n}.jpg", **{f"{name}.txt": lines("", "a{n} {kind}", own) for name, own in rows.items()})
    assert read(tmp_path)[0] == read(tmp_path, "data.splits.train=trainval.txt")[0] == BOTH
