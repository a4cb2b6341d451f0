import pytest

from hpo.core.errors import InputError
from tests.support.layouts import each_reading, in_splits, read, write

TRAIN, TRAIN_TEST, ALL = in_splits("train"), in_splits("train", "test"), in_splits("train", "val", "test")
LAYOUTS = {
    "class folders": (["{kind}/{n}.png"], TRAIN, ""),
    "prefixed splits": (["zoo_train/{kind}/{n}.png", "zoo_val/{kind}/{n}.png", "zoo_test/{kind}/{n}.png"], ALL, ""),
    "spaces and capitals": (["Training Data/{kind}/{n}.png", "TestSet/{kind}/{n}.png"], TRAIN_TEST, ""),
    "joined words": (["trainset/{kind}/{n}.png", "dev/{kind}/{n}.png", "testset/{kind}/{n}.png"], ALL, ""),
    "wrapped": (["archive/v2/{kind}/{n}.png"], TRAIN, ""),
    "wrapped splits": (["archive/zoo/train/{kind}/{n}.png", "archive/zoo/test/{kind}/{n}.png"], TRAIN_TEST, ""),
    "wrapped inside one split": (["train/images/{kind}/{n}.png", "test/{kind}/{n}.png"], TRAIN_TEST, ""),
    "wildcards in a name": (["zoo [v2] *<class>/{kind}/{n}.png"], TRAIN, ""),
    "splits inside classes": (["{kind}/train/{n}.png", "{kind}/test/{n}.png"], TRAIN_TEST, ""),
    "a copy among the classes": (["{kind}/{n}.png", "zoo/{kind}/{n}.png"], TRAIN, "8 image(s) get no labels"),
    "a copy among the splits": (
        [f"{top}{split}/{{kind}}/{{n}}.png" for top in ("", "zoo/") for split in ("train", "test")],
        TRAIN_TEST,
        "16 image(s) in",
    ),
    "examples beside the set": (["zoo/train/{kind}/{n}.png", "examples/{n}.png"], TRAIN, "examples have no labels"),
    "a flat test split": (["train/{kind}/{n}.png", "test/{n}.png"], TRAIN, "test have no labels"),
    "a test split of one dummy class": (["train/{kind}/{n}.png", "test/unknown/{n}.png"], TRAIN, "8 image(s) in"),
    "unlabelled beside classes": (["{kind}/{n}.png", "test_images/{n}.png"], TRAIN, "test_images/**"),
    "predictions beside classes": (["{kind}/{n}.png", "predict/{n}.png"], TRAIN, "predict/**"),
    "a labelled test beside classes": (["{kind}/{n}.png", "test/{kind}/{n}.png"], TRAIN_TEST, ""),
    "parts": (["part_1/{kind}/{n}.png", "part_2/{kind}/{n}.png"], in_splits("train", each=8), ""),
    "names with dots": (["train/{kind}.{n}.jpg", "test/{n}.jpg"], TRAIN, "test have no labels"),
    "names in both splits": (["train/{kind}_{n}.jpg", "test/{kind}{n}.png"], TRAIN_TEST, ""),
    "names of two words": (["images/red_{kind}_{n}.jpg"], in_splits("train", kinds=("red_fox", "red_owl")), ""),
    "names as Windows numbers them": (["{kind} ({n}).jpg"], TRAIN, ""),
    "names that end in the class": (["{n}_{kind}.jpg"], TRAIN, ""),
    "a class called train": (["train/{n}.png", "bus/{n}.png"], in_splits("train", kinds=("train", "bus"), each=8), ""),
    "two classes, one called test": (
        ["test/{n}.png", "control/{n}.png"],
        in_splits("train", kinds=("test", "control"), each=8),
        "",
    ),
    "classes that mention splits": (
        ["freight_train/{n}.png", "test_tube/{n}.png", "bus/{n}.png"],
        in_splits("train", kinds=("freight_train", "test_tube", "bus"), each=8),
        "",
    ),
    "photos of people in masks": (
        ["mask/{n}_mask.png", "no_mask/{n}.png"],
        in_splits("train", kinds=("mask", "no_mask"), each=8),
        "",
    ),
    "classes that all mention splits": (
        ["train_station/{n}.png", "test_tube/{n}.png"],
        in_splits("train", kinds=("train_station", "test_tube"), each=8),
        "",
    ),
    "patients inside the classes": (["{kind}/patient{n}/0.png"], TRAIN, ""),
    "a class called photo": (
        ["photo/{n}.png", "sketch/{n}.png"],
        in_splits("train", kinds=("photo", "sketch"), each=8),
        "",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_classes_and_splits_and_counts_the_rest(name, tmp_path):
    patterns, counts, warned = LAYOUTS[name]
    found, warnings = read(write(tmp_path, *patterns))
    assert found == counts
    assert warned in warnings if warned else not warnings


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{kind}/images/{n}.png", "{kind}/masks/{n}.png"),
        ("{kind}/{n}.png", "{kind}/{n}-seg.png"),
        ("{kind}/{n}.jpg", "{kind}/mask_{n}.png"),
        ("{kind}/{n}.png", "{kind} GT/{n}.png"),
        ("images/{kind}/{n}.jpg", "segmentations/{kind}/{n}.png"),
        ("train/{kind}/{n}.png", "ground_truth/{kind}/{n}_mask.png"),
    ],
)
def test_masks_are_left_out_and_counted(images, masks, tmp_path):
    found, warnings = read(write(tmp_path, images, masks=[masks]))
    assert found == TRAIN
    assert sum(int(part.split()[-1]) for part in warnings.split(" image(s)")[:-1]) == 8


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["images/{n}.png"], ["masks/{n}.png"]),
        (["JPEGImages/{n}.jpg"], ["SegmentationClass/{n}.png"]),
        (["train/img/{n}.png", "val/img/{n}.png"], ["train/labels/{n}.png", "val/labels/{n}.png"]),
    ],
)
def test_a_segmentation_set_is_refused(images, masks, tmp_path):
    with pytest.raises(InputError, match="looks like a segmentation set"):
        read(write(tmp_path, *images, masks=masks))


@pytest.mark.parametrize(
    "patterns",
    [
        ["{n}.png"],
        ["train/{n}.png", "test/{n}.png"],
        ["train_images/{n}.png", "test_images/{n}.png"],
        ["images/train2017/{n}.png", "images/val2017/{n}.png"],
        ["trainA/{n}.png", "trainB/{n}.png", "testA/{n}.png"],
        ["images_1/{n}.png", "images_2/{n}.png"],
        ["IMG_{n}.jpg", "DSC_{n}.jpg"],
    ],
)
def test_images_without_classes_are_refused(patterns, tmp_path):
    with pytest.raises(InputError, match="No classes were found"):
        read(write(tmp_path, *patterns))


def test_folders_that_hold_the_same_folders_are_offered_in_each_reading(tmp_path):
    write(tmp_path, "colour/{kind}/{n}.png", "grey/{kind}/{n}.png")
    assert each_reading(tmp_path) == [
        in_splits("train", kinds=("colour", "grey"), each=8),
        in_splits("train", each=8),
        in_splits("train", kinds=("colour/fox", "colour/owl", "grey/fox", "grey/owl")),
        TRAIN,
        TRAIN,
    ]


@pytest.mark.parametrize(
    ("patterns", "classes"),
    [
        (["wild/{kind}/{n}.png", "tame/cat/{n}.png"], [{"wild", "tame"}, {"fox", "owl", "cat"}]),
        (["train/{kind}/{n}.png", "bus/{n}.png", "car/{n}.png"], [{"train", "bus", "car"}, {"fox", "owl"}]),
        (["images/{n}.png", "manual/{n}.png"], [{"images", "manual"}]),
        (
            ["photo/{kind}/{n}.png", "art/{kind}/{n}.png"],
            [{"photo", "art"}, {"fox", "owl"}, {"photo/fox", "photo/owl", "art/fox", "art/owl"}, *[{"fox", "owl"}] * 2],
        ),
    ],
)
def test_doubtful_classes_are_only_offered(patterns, classes, tmp_path):
    assert [
        {key.removeprefix("train:") for key in each} for each in each_reading(write(tmp_path, *patterns))
    ] == classes


def test_choosing_among_training_folders_keeps_the_test_split(tmp_path):
    write(tmp_path, "train_a/{kind}/{n}.png", "train_b/{kind}/{n}.png", "test/{kind}/{n}.png")
    assert each_reading(tmp_path) == [TRAIN_TEST, TRAIN_TEST, TRAIN_TEST | in_splits("train", each=8)]


def test_two_datasets_are_offered_one_by_one(tmp_path):
    write(tmp_path, "small/train/{kind}/{n}.png", "small/test/{kind}/{n}.png", "large/train/{kind}/{n}.png")
    assert each_reading(tmp_path) == [TRAIN, TRAIN_TEST]


def test_a_prefix_that_may_be_a_patient_is_only_offered(tmp_path):
    assert each_reading(write(tmp_path, "p1_{n}.png", "p2_{n}.png")) == [in_splits("train", kinds=("p1", "p2"), each=8)]


@pytest.mark.parametrize(
    ("pattern", "counts"),
    [
        ("test/{kind}/{n}.png", in_splits("test")),
        ("fox/{n}.png", {"train:fox": 8}),
        ("x/fox_{n}.png", {"train:fox": 8}),
    ],
)
def test_with_a_models_classes_one_split_or_one_class_is_enough(pattern, counts, tmp_path):
    assert read(write(tmp_path, pattern), known=["Fox", "owl"])[0] == counts
