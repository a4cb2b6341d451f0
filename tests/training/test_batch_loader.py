import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from hpo.datasets.arrays import PixelFile, Uncropped
from hpo.training.batch_loader import BatchLoader
from tests.support.training import learner_of, losses, sample

CPU = torch.device("cpu")


@pytest.fixture
def sets(tmp_path, monkeypatch):
    """The same images in memory and in a file. Their uncropped versions are their negatives."""
    monkeypatch.setattr("hpo.training.read_ahead._SMALLEST_BATCH_BYTES", 0)
    images = sample(160)
    pixels, ratios = images.pixels, np.linspace(0.5, 2, len(images.labels), dtype=np.float32)
    np.stack([pixels, 255 - pixels], axis=1).tofile(path := tmp_path / "pixels.u8")
    centres, wholes = (PixelFile(path, pixels.shape, 2, version) for version in (0, 1))
    return (
        replace(images, uncropped=Uncropped(255 - pixels, ratios)),
        replace(images, pixels=centres, uncropped=Uncropped(wholes, ratios)),
    )


@pytest.fixture
def reads(monkeypatch):
    """The rows of each read from a file, and whether it was in the background."""
    seen, read_into = [], PixelFile.read_into

    def recorded(self, images, rows):
        seen.append((rows.tolist(), threading.current_thread() is not threading.main_thread()))
        read_into(self, images, rows)

    monkeypatch.setattr(PixelFile, "read_into", recorded)
    return seen


@pytest.mark.parametrize(
    ("device", "memory_fraction"), [("cpu", 1), *(pytest.param("cuda", f, marks=pytest.mark.gpu) for f in (0, 1))]
)
def test_batches_are_the_rows_asked_for_whatever_was_expected(device, memory_fraction, sets):
    pixels, ratios = sets[0].pixels, sets[0].uncropped.aspect_ratios
    for images in sets:
        loader = BatchLoader(images, torch.device(device), memory_fraction)
        batches = loader.rows("train", shuffle=True).split(16)
        for expected, asked in [(batches, batches[:2]), (batches[5:], [*batches[:7], batches[0], *batches[7:]])]:
            loader.expect(expected)
            loader.expect(expected, uncropped=True)
            served = [(loader.batch(rows), loader.labels_of(rows), *loader.uncropped_batch(rows)) for rows in asked]
            for rows, found in zip(map(torch.Tensor.numpy, asked), served, strict=True):
                wanted = pixels[rows], images.labels[rows], 255 - pixels[rows], ratios[rows]
                assert all(map(np.array_equal, (each.cpu() for each in found), wanted))


@pytest.mark.parametrize("crop_scale", [1, 0.5])
def test_a_trial_reads_each_batch_once_in_the_background_and_trains_as_from_memory(crop_scale, sets, reads):
    settings = {"crop_scale": crop_scale, "augmentation": "crop_flip", "weight_averaging": True}
    from_memory, from_file = (losses(learner_of("resnet", images=each, **settings), 2) for each in sets)
    assert from_file == from_memory
    assert [is_in_background for _, is_in_background in reads] == [True] * 2 * (5 + 1 + 4), "train, BatchNorm, val"


def test_reading_starts_with_the_first_batch_taken_and_stays_three_ahead(sets, reads):
    loader = BatchLoader(sets[1], CPU)
    batches = loader.rows("train").split(16)
    loader.expect(batches[5:])
    loader.expect(batches)
    loader.batch(batches[0])
    loader._pixels._reader.shutdown()
    assert sorted(rows for rows, _ in reads) == sorted(rows.tolist() for rows in batches[:4])


def test_small_batches_are_read_on_the_training_thread(sets, reads, monkeypatch):
    monkeypatch.setattr("hpo.training.read_ahead._SMALLEST_BATCH_BYTES", 100 * 28 * 28)
    loader = BatchLoader(sets[1], CPU)
    loader.expect(batches := loader.rows("train").split(100))
    for rows in batches:
        loader.batch(rows)
    assert [(len(rows), is_in_background) for rows, is_in_background in reads] == [(100, True), (60, False)]


def test_a_file_that_is_cut_short_is_named_on_the_training_thread(sets):
    loader = BatchLoader(sets[1], CPU)
    sets[1].pixels.path.write_bytes(b"")
    loader.expect(batches := loader.rows("train").split(16))
    with pytest.raises(OSError, match=r"pixels\.u8 has been cut short\. Run the command again"):
        loader.batch(batches[0])
