import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hpo.core.errors import InputError
from hpo.datasets.cache import cached_pixels
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from tests.support.sweeps import small_folder

PIXELS = np.random.default_rng(0).integers(0, 256, (100, 8, 8, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HPO_CACHE", str(tmp_path / "cache"))


class Decoder:
    calls = 0

    def __call__(self, sink):
        self.calls += 1
        sink.write(PIXELS.tobytes())
        return {"shape": list(PIXELS.shape)}


def test_sweeps_that_start_together_decode_once():
    decode, rows = Decoder(), np.random.default_rng(0).permutation(100)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cached_pixels("photos", "1", decode)[0], range(4)))
    assert decode.calls == 1
    assert all(np.array_equal(pixels[rows], PIXELS[rows]) for pixels in results)


def test_pixels_reach_a_worker_as_a_path():
    pixels, _ = cached_pixels("photos", "1", Decoder())
    pixels[np.arange(3)]
    assert len(sent := pickle.dumps(pixels)) < 1000
    assert np.array_equal(pickle.loads(sent)[np.arange(100)], PIXELS)


def test_an_old_version_goes_once_no_sweep_uses_it():
    old, _ = cached_pixels("photos", "1", Decoder())
    path = old.path
    cached_pixels("photos", "2", Decoder())
    assert path.exists()
    del old
    gc.collect()
    cached_pixels("photos", "2", Decoder())
    assert not path.exists()


@pytest.mark.parametrize("name", ["pixels.u8", "index.json"])
def test_a_damaged_cache_is_made_again(name):
    decode = Decoder()
    (cached_pixels("photos", "1", decode)[0].path.parent / name).write_bytes(b"{")
    assert np.array_equal(cached_pixels("photos", "1", decode)[0][np.arange(100)], PIXELS)
    assert decode.calls == 2


def test_an_interrupted_decoding_leaves_nothing(tmp_path):
    def interrupted(sink):
        sink.write(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_pixels("photos", "1", interrupted)
    assert not list(tmp_path.rglob("pixels.u8"))


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="Set HPO_CACHE"):
        cached_pixels("photos", "1", Decoder())


def test_a_cache_that_was_zeroed_in_part_is_made_again():
    cached_pixels("photos", "1", Decoder())[0].path.write_bytes(PIXELS.tobytes()[:-100] + bytes(100))
    assert np.array_equal(cached_pixels("photos", "1", Decoder())[0][np.arange(100)], PIXELS)


@pytest.mark.parametrize("source", [Source(dataset="fashion_mnist_sample"), Source(path=None)], ids=["built in", "own"])
def test_images_that_the_disk_cannot_hold_are_refused_before_any_is_decoded(source, monkeypatch):
    source = replace(source, image_size=2048, path=None if source.dataset else small_folder())
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(InputError, match=r"Decoded at 2048 px, the images need .*B, and the disk of .* has 100MB free"):
        load(source)
