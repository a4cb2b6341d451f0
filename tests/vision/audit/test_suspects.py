from dataclasses import replace

import numpy as np
import torch
from sklearn.datasets import load_digits

from hpo.datasets.image_set import ImageSet
from hpo.vision.audit.suspects import find_suspects

FEATURES, DIGITS = load_digits(n_class=5, return_X_y=True)
ROWS = np.arange(len(DIGITS))
IMAGES = ImageSet(
    "digits", (15 * FEATURES).astype(np.uint8).reshape(-1, 8, 8, 1), DIGITS, {}, list("abcde"), [], [], ""
)


def suspects_of(images, problem, features=FEATURES):
    return [each for each in find_suspects(images, ROWS, torch.tensor(features).float()) if each.problem == problem]


def test_flipped_labels_come_first_with_their_true_class():
    flipped, labels = ROWS[::20], DIGITS.copy()
    labels[flipped] = (labels[flipped] + 2) % 5
    first = suspects_of(replace(IMAGES, labels=labels), "label")[: len(flipped)]
    assert (
        sum(each.row in flipped and each.suggestion == "abcde"[DIGITS[each.row]] for each in first)
        >= 0.9 * len(first)
        > 40
    )


def test_a_missing_label_of_a_multi_label_image_is_suggested():
    labels = np.column_stack([DIGITS == 0, DIGITS < 2]).astype(np.float32)
    labels[0, 1] = 0
    worst = suspects_of(replace(IMAGES, labels=labels, classes=["zero", "small"]), "label")[:5]
    assert (0, "zero|small") in [(each.row, each.suggestion) for each in worst]


def test_copies_do_not_vouch_for_each_others_wrong_label():
    features, labels, copies = FEATURES.copy(), DIGITS.copy(), ROWS.copy()
    features[:30], labels[:30], copies[:30] = features[0], 3, 0
    found = suspects_of(replace(IMAGES, labels=labels, copies=copies, related=copies), "label", features)
    assert {each.row for each in found if each.suggestion == "a"} >= set(range(30))


def test_a_conflict_names_a_copy_with_another_label_and_suggests_the_likely_one():
    features, copies = FEATURES.copy(), ROWS.copy()
    features[1], copies[1], copies[7] = features[0], 0, 2
    images = replace(IMAGES, copies=copies, related=copies)
    assert [(s.row, s.copy_of, s.suggestion) for s in suspects_of(images, "conflict", features)] == [
        (0, 1, "a"),
        (1, 0, "a"),
    ]
    assert [(s.row, s.copy_of) for s in suspects_of(images, "duplicate", features)] == [(2, 7), (7, 2)]


def test_blank_images_are_outliers_even_without_features():
    pixels = IMAGES.pixels.copy()
    pixels[5], pixels[9] = 0, 200
    assert [(s.row, s.problem) for s in find_suspects(replace(IMAGES, pixels=pixels), ROWS, None)] == [
        (5, "outlier"),
        (9, "outlier"),
    ]


def test_images_of_another_kind_are_the_worst_outliers_even_if_there_are_a_few():
    features = FEATURES.copy()
    features[:3] = 16 - features[:3]
    found = suspects_of(IMAGES, "outlier", features)
    assert {each.row for each in found[:3]} == {0, 1, 2} and len(found) < 0.04 * len(ROWS)
