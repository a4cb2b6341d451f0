import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import hpo
from hpo.config.datasets import SAMPLE
from hpo.datasets.decoding import from_array
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from tests.support.sweeps import run_here, small_sweep


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    sweep = small_sweep({"epochs": 1, "batch_size": 128, "lr": 0.01}, data={"dataset": SAMPLE}, budget={"trials": 1})
    return hpo.load_model(run_here(sweep, tmp_path_factory.mktemp("runs")).folder)


def marked(classifier, images):
    return np.mean([prediction.unfamiliar for prediction in classifier.predict(images)])


def test_a_small_network_from_scratch_knows_its_own_test_images(classifier):
    images = load(Source(dataset=SAMPLE))
    assert marked(classifier, map(from_array, images.pixels[images.splits["test"]])) <= 0.03


def test_it_marks_noise_blank_images_and_pieces_of_photos(classifier):
    rng, photo = np.random.default_rng(0), load_sample_image("china.jpg")
    noise = [Image.fromarray(rng.integers(256, size=(side, side), dtype=np.uint8)) for side in range(28, 228, 5)]
    blank = [Image.new("L", (40, 40), level) for level in range(0, 256, 15)]
    pieces = [Image.fromarray(photo[top:, left:][:120, :120]) for top, left in rng.integers(300, size=(50, 2))]
    assert (marked(classifier, noise), marked(classifier, blank)) == (1, 1)
    assert marked(classifier, pieces) >= 0.9
