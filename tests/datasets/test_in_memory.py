import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import hpo
from hpo.api.inputs import plain_sweep
from hpo.core.errors import InputError
from hpo.datasets.in_memory import records_of
from hpo.datasets.loading import load
from hpo.datasets.opening import open_source
from hpo.sweep.plan import read_sweep
from tests.support.sweeps import GARMENTS, Notes, garments, run_here, small_folder, small_sweep

PIXELS = np.concatenate([garments(label, 40) for label in GARMENTS.values()])
NAMES = np.repeat(list(GARMENTS), 40)


def paths():
    return [small_folder() / name / f"{number}.png" for name in GARMENTS for number in range(40)]


def hugging_face():
    columns = {"image": list(map(Image.fromarray, PIXELS)), "label": NAMES.tolist()}
    return datasets.Dataset.from_dict(columns).class_encode_column("label")


KINDS = {
    "a DataFrame of paths": lambda: pandas.DataFrame({"Finding": NAMES, "scan": paths(), "age": None}),
    "a DataFrame of images": lambda: pandas.DataFrame({"x": list(PIXELS), "label": pandas.Categorical(NAMES)}),
    "arrays": lambda: (PIXELS, NAMES),
    "flattened": lambda: (PIXELS.reshape(120, -1).astype(int), pandas.Series(NAMES)),
    "tensors": lambda: (torch.tensor(PIXELS)[:, None] / 255, NAMES.tolist()),
    "a Dataset": lambda: ImageFolder(
        small_folder(), transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    ),
    "Hugging Face": hugging_face,
    "one-hot columns": lambda: (PIXELS, pandas.get_dummies(NAMES)),
    "a column of labels": lambda: (PIXELS, pandas.DataFrame({"Finding": NAMES})),
    "a DataFrame with one-hot columns": lambda: pandas.get_dummies(NAMES).convert_dtypes().assign(scan=paths()),
}


def loaded(data, folder):
    _, settings = read_sweep(plain_sweep(small_sweep(data=data), folder, Notes()), ())
    return load(open_source(settings.data, folder))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_images_and_labels(kind, tmp_path):
    images = loaded(KINDS[kind](), tmp_path)
    found = {(pixels.tobytes(), images.label_of(row)) for row, pixels in enumerate(images.pixels[np.arange(120)])}
    assert found == set(zip((pixels.tobytes() for pixels in PIXELS), NAMES, strict=True))


def test_splits_may_be_given_apart_and_labels_as_a_matrix(tmp_path):
    one_hot = np.eye(3)[np.arange(120) // 40]
    images = loaded({"train": (PIXELS[::2], one_hot[::2]), "Validation": (PIXELS[1::4], one_hot[1::4])}, tmp_path / "a")
    assert (images.classes, len(images.splits["val"]), images.multi_label) == (["0", "1", "2"], 30, False)
    assert loaded((PIXELS, one_hot + np.roll(one_hot, 1, axis=1)), tmp_path / "b").labels.sum() == 240


def test_a_sweep_resumes_with_the_same_data_refuses_other_data_and_predicts_arrays(tmp_path):
    def run(labels, jobs=None):
        sweep = plain_sweep(small_sweep({"lr": 0.01}, data=(PIXELS, labels)), tmp_path / "small", Notes())
        return run_here(sweep, tmp_path, jobs=jobs)

    first = run(NAMES, jobs=1).trials[0].history
    with pytest.raises(InputError, match="began with other images"):
        run(NAMES[::-1])
    sweep = run(NAMES)
    assert sweep.best.history[: len(first)] == first and "<table" in sweep._repr_html_()

    classifier = hpo.load_model(sweep)
    expected = classifier.probabilities(paths())
    for batch in (PIXELS, torch.tensor(PIXELS)[:, None] / 255, list(PIXELS[..., None]), PIXELS.reshape(120, -1)):
        assert classifier.probabilities(batch).equal(expected)
    assert len(classifier.predict(PIXELS[0])) == 1 and len(classifier.predict(PIXELS[:3])) == 3
    assert sorted(each.path for each in classifier.predict(small_folder())) == sorted(map(str, paths()))
    with pytest.raises(InputError, match="without normalising"):
        classifier.predict(PIXELS / 127 - 1)

    own, given = hpo.evaluate(sweep), hpo.evaluate(hpo.export(sweep, tmp_path / "model"), (PIXELS, NAMES))
    assert own.metrics["accuracy"] == sweep.best.test_accuracy == np.trace(own.confusion) / 18
    assert len(given.predictions) == 36 and (NAMES[given.predictions["path"]] == given.predictions["label"]).all()


@pytest.mark.parametrize(
    "wrong", [7, PIXELS, (PIXELS, NAMES[:5]), ([{1}], ["a"])], ids=["a number", "no labels", "too few", "a set"]
)
def test_a_wrong_type_is_told_the_right_ones(wrong, tmp_path):
    with pytest.raises(hpo.HpoError, match="Give "):
        hpo.run(wrong, tmp_path)
    assert {"run", "audit", "evaluate", "export", "refit", "load_model"} <= set(dir(hpo))


class Pairs(list):
    def __init__(self, labels, classes=tuple(GARMENTS)):
        super().__init__(zip(PIXELS, labels, strict=False))
        self.classes = classes


NUMBERS = np.where(np.arange(120) % 10, np.arange(120) // 40, -1)
PARTLY_LABELLED = {
    "a Dataset": lambda: Pairs(torch.tensor(NUMBERS), np.array(list(GARMENTS))),
    "nested wrappers": lambda: Subset(ConcatDataset([Subset(Pairs(NUMBERS), range(120))]), torch.arange(120)),
    "Hugging Face": lambda: datasets.Dataset.from_dict(
        {"image": list(map(Image.fromarray, PIXELS)), "label": NUMBERS}
    ).cast_column("label", datasets.ClassLabel(names=list(GARMENTS))),
    "NA in a Series": lambda: (PIXELS, pandas.Series(NAMES, dtype="string").where(NUMBERS >= 0)),
    "NA in pairs": lambda: list(zip(PIXELS, pandas.Series(NAMES, dtype="string").where(NUMBERS >= 0), strict=True)),
    "NA in one-hot columns": lambda: (
        PIXELS,
        pandas.get_dummies(NAMES, dtype="Int64").where(pandas.Series(NUMBERS >= 0), axis=0),
    ),
}


@pytest.mark.parametrize("kind", PARTLY_LABELLED)
def test_a_negative_or_missing_label_is_no_label(kind, tmp_path):
    images = loaded(PARTLY_LABELLED[kind](), tmp_path)
    assert list(map(images.label_of, range(len(images.labels)))) == NAMES[NUMBERS >= 0].tolist()
    assert "12 row(s) have no label" in images.warnings[0]


def test_without_names_minus_one_is_a_class_and_is_pointed_out(tmp_path):
    plain_sweep(small_sweep(data=(PIXELS, NUMBERS)), tmp_path, notes := Notes())
    assert "The label -1 is read as a class" in notes


def labels_of(data):
    return [cells["label"] for _, cells in records_of(data)]


def test_classes_name_the_labels_only_where_they_fit():
    def folder(transform):
        return Subset(ImageFolder(small_folder(), target_transform=transform), [0, -1])

    first, *_, last = sorted(GARMENTS)
    assert labels_of(folder(None)) == labels_of(folder(torch.tensor)) == [first, last]
    assert labels_of(folder(lambda number: 2 - number)) == labels_of(folder({0: 2, 2: 0}.__getitem__)) == [2, 0]
    assert labels_of(ConcatDataset([Pairs([0], ["fox"]), Pairs([0], ["owl"])])) == ["fox", "owl"]
    assert labels_of(ConcatDataset([Pairs([1]), folder(lambda number: 2 - number)])) == [1, 2, 0]
    with pytest.raises(InputError, match="the label 3, but only the classes 0 to 2 have names"):
        labels_of(Pairs([1, 2, 3]))


def test_one_hot_rows_in_a_column_are_classes_and_an_unclear_matrix_is_refused(tmp_path):
    one_hot = np.eye(3)[np.arange(120) // 40]
    images = loaded(pandas.DataFrame({"scan": paths(), "label": list(one_hot)}), tmp_path / "a")
    assert (images.classes, images.multi_label) == (["0", "1", "2"], False)
    for value in (-1, 0.9, np.nan, pandas.NA):
        with pytest.raises(InputError, match="The labels of image 1 are"):
            labels_of((PIXELS[:2], [[0, 1], [value, 0]]))


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_int64_scans_share_one_range(bands, tmp_path):
    scans = np.repeat(PIXELS[..., None].astype(np.int64), bands, axis=3)
    scans[1::2] *= 16
    images = loaded((scans, NAMES), tmp_path)
    assert images.levels == (0, 4080)
    assert np.array_equal(images.pixels[np.arange(120)][..., 0], (scans[..., 0] / 16).round())
