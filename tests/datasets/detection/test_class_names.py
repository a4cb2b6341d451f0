import pytest

from tests.support.layouts import ROWS, in_splits, lines, read, write


def with_test_labels(root, label):
    text = lines("id,label,split", "a{n},{kind},train") + lines("", f"b{{n}},{label},test")
    return write(root, "a{n}.png", "b{n}.png", **{"l.csv": text})


def test_folders_in_another_letter_case_are_the_same_classes(tmp_path):
    write(tmp_path, "train/{kind}/{n}.png", "test/{kind}/{n}.png")
    (tmp_path / "test/fox").rename(tmp_path / "test/FOX")
    found, warnings = read(tmp_path)
    assert found == in_splits("train", "test") and "'FOX' as 'fox'" in warnings
    assert read(tmp_path, "data.class_names={}")[0]["test:FOX"] == 4


def test_the_most_frequent_spelling_names_the_class(tmp_path):
    text = lines("x,label", lambda n, kind: f"{n},{kind.title() if n < 2 else kind}")
    assert read(write(tmp_path, "{n}.png", **{"l.csv": text}))[0] == in_splits("train")


def test_whole_numbers_are_the_same_with_a_decimal_point(tmp_path):
    train, test = (lines("id,label", lambda n, kind, end=end: f"{n},{n % 2}{end}") for end in ("", ".0"))
    write(tmp_path, "train/{n}.png", "test/{n}.png", **{"train.csv": train, "test.csv": test})
    assert read(tmp_path)[0] == in_splits("train", "test", kinds="01")


def test_a_small_and_a_capital_letter_are_two_classes(tmp_path):
    text = lines("x,label", lambda n, kind: f"{n},{'aA'[n % 2]}")
    assert read(write(tmp_path, "{n}.png", **{"l.csv": text})) == (in_splits("train", kinds="aA"), "")


@pytest.mark.parametrize("placeholder", ["-1", "unknown", "?"])
def test_one_label_for_all_test_images_is_a_placeholder(placeholder, tmp_path):
    found, warnings = read(with_test_labels(tmp_path, placeholder))
    assert found == in_splits("train")
    assert f"8 image(s) are left out, since data.class_names gives their label, '{placeholder}', no class" in warnings


def test_a_test_split_of_one_real_class_is_kept(tmp_path):
    assert read(with_test_labels(tmp_path, "fox"))[0]["test:fox"] == len(ROWS)


def test_given_names_replace_numbers_and_drop_one_of_several_labels(tmp_path):
    write(tmp_path, "{n}.png", **{"l.csv": lines("x,label", lambda n, kind: f"{n},{n % 2}{'|2' * (n < 3)}")})
    assert read(tmp_path, "data.class_names={0: fox, 1: owl, 2: ''}")[0] == in_splits("train")
