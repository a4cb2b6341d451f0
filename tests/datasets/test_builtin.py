"""torchvision reads real files here, small ones in each set's format. Only its checksums and addresses are changed."""

import gzip
import hashlib
import pickle
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.resources import files

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

from hpo.config.datasets import SAMPLE
from hpo.core.errors import InputError
from hpo.datasets.loading import load
from hpo.datasets.source import TORCHVISION, Source

LABELS = np.arange(40) % 10
COLOUR = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), dtype=np.uint8)
GREY = COLOUR[:, :28, :28, :1]
TRAIN, TEST = slice(0, 30), slice(30, 40)


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_idx(folder, gzipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in {"train": TRAIN, "t10k": TEST}.items():
        for kind, array in {"images-idx3": GREY[rows, ..., 0], "labels-idx1": LABELS[rows].astype(np.uint8)}.items():
            content = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape) + array.tobytes()
            name = f"{part}-{kind}-ubyte{'.gz' * gzipped}"
            (folder / name).write_bytes(gzip.compress(content) if gzipped else content)


def assert_is(images, pixels):
    assert np.array_equal(images.pixels, pixels)
    assert images.labels.tolist() == LABELS.tolist()
    assert images.splits["test"].tolist() == list(range(30, 40))
    assert (images.counts("train").tolist(), images.counts("val").tolist()) == ([2] * 10, [1] * 10)


def test_the_sample_is_small_stratified_and_credited():
    images, folder = load(Source(dataset=SAMPLE)), files("hpo.datasets.sample")
    assert (images.image_size, images.channels, images.classes[9]) == (28, 1, "ankle boot")
    assert set(images.counts("train") + images.counts("val")) == {700}
    assert (set(images.counts("val")), set(images.counts("test"))) == ({105}, {150})
    assert len(folder.joinpath("fashion_mnist.npz").read_bytes()) < 4_000_000
    assert "Zalando" in folder.joinpath("LICENSE").read_text()


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_mnist_from_torchvisions_folder(name, tmp_path):
    write_idx(tmp_path / TORCHVISION[name] / "raw")
    assert_is(load(Source(dataset=name, root=tmp_path)), GREY)


@pytest.mark.parametrize("gzipped", [False, True])
def test_mnist_from_its_four_files(gzipped, tmp_path):
    write_idx(tmp_path, gzipped)
    assert_is(load(Source(dataset="mnist", root=tmp_path)), GREY)


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar(name, key, tmp_path, monkeypatch):
    dataset = getattr(datasets, TORCHVISION[name])
    (folder := tmp_path / dataset.base_folder).mkdir()
    for manifest, rows in {"train_list": TRAIN, "test_list": TEST}.items():
        batch = {"data": COLOUR[rows].transpose(0, 3, 1, 2).reshape(-1, 3072), key: LABELS[rows].tolist()}
        (file := folder / getattr(dataset, manifest)[0][0]).write_bytes(pickle.dumps(batch))
        monkeypatch.setattr(dataset, manifest, [[file.name, md5(file)]])
    (file := folder / dataset.meta["filename"]).write_bytes(pickle.dumps({dataset.meta["key"]: list("abcdefghij")}))
    monkeypatch.setitem(dataset.meta, "md5", md5(file))
    assert_is(images := load(Source(dataset=name, root=tmp_path)), COLOUR)
    assert images.classes == list("abcdefghij")


def test_svhn_whose_zero_is_stored_as_ten(tmp_path, monkeypatch):
    for split, rows in {"train": TRAIN, "test": TEST}.items():
        file, labels = tmp_path / f"{split}_32x32.mat", np.where(LABELS == 0, 10, LABELS)
        scipy.io.savemat(file, {"X": COLOUR[rows].transpose(1, 2, 3, 0), "y": labels[rows, None]})
        monkeypatch.setitem(datasets.SVHN.split_list, split, ["", file.name, md5(file)])
    assert_is(load(Source(dataset="svhn", root=tmp_path)), COLOUR)


def test_a_named_set_takes_another_size_and_colour(tmp_path):
    write_idx(tmp_path)
    in_colour = load(Source(dataset="mnist", root=tmp_path, channels=3))
    assert np.array_equal(in_colour.pixels[np.arange(40)], GREY.repeat(3, axis=3))
    assert load(Source(dataset="mnist", root=tmp_path, image_size=14)).pixels.shape == (40, 14, 14, 1)


@pytest.mark.parametrize("name", TORCHVISION)
def test_a_root_without_the_set_says_what_to_name(name, tmp_path):
    with pytest.raises(InputError, match=f"holds no complete copy of {name}"):
        load(Source(dataset=name, root=tmp_path))


@pytest.mark.parametrize(("inner", "gzipped"), [(".", True), (".", False), ("MNIST/raw", False)])
def test_a_file_cut_short_is_bad_input(inner, gzipped, tmp_path):
    write_idx(tmp_path / inner, gzipped)
    file = next(tmp_path.rglob("train-images*"))
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(InputError, match=r"damaged|no complete copy"):
        load(Source(dataset="mnist", root=tmp_path))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder of a server on this machine, from which torchvision then downloads MNIST."""
    (folder := tmp_path / "mirror").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HPO_CACHE", str(tmp_path / "cache"))
        yield folder
        server.shutdown()


def test_a_failed_download_names_the_ways_out(mirror):
    with pytest.raises(InputError, match=f"(?s)mnist could not be downloaded .*404.*data.root.*{SAMPLE}"):
        load(Source(dataset="mnist"))


def test_a_set_is_downloaded_once(mirror, monkeypatch, capsys):
    write_idx(mirror, gzipped=True)
    monkeypatch.setattr(datasets.MNIST, "resources", [(file.name, md5(file)) for file in mirror.iterdir()])
    assert_is(load(Source(dataset="mnist")), GREY)
    for file in mirror.iterdir():
        file.unlink()
    assert_is(load(Source(dataset="mnist")), GREY)
    assert capsys.readouterr().out == ""
