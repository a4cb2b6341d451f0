"""fastai's and AutoGluon's side of `photos.py`. It runs in the peer's own environment, and imports nothing of hpo.

    python experiments/photo_peers.py fastai-plan FOLDER BACKBONE SECONDS SEED
    python experiments/photo_peers.py fastai FOLDER BACKBONE SECONDS SEED PLAN
    python experiments/photo_peers.py autogluon FOLDER BACKBONE SECONDS SEED

FOLDER has `train` and `test`, each with a folder for each class. The last line of output is JSON.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

BEGAN = time.monotonic()
SIZES = (224, 168, 112, 84)
BATCH_SIZE = 32
FEWEST_EPOCHS = 3
"""One with the backbone frozen, and two without. A size at which they do not fit is passed over."""


def images_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*/*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))


def learner(folder: Path, backbone: str, size: int, seed: int):
    """As fastai's tutorials have it. Validation selects nothing there, so it gets only 2% of the images."""
    import fastai.vision.all as fv

    fv.set_seed(seed)
    files = images_in(folder / "train")
    if is_small(files):  # Crops and warps cost more than they give on thumbnails in so few epochs.
        item, batch = fv.Resize(size), []
    else:
        item, batch = fv.RandomResizedCrop(size, min_scale=0.5), [fv.Flip()]
    loaders = fv.ImageDataLoaders.from_path_func(
        folder, files, fv.parent_label, 0.02, seed, item_tfms=item, batch_tfms=batch, bs=BATCH_SIZE, num_workers=0
    )
    if backbone.startswith("timm/"):
        return fv.vision_learner(loaders, backbone.removeprefix("timm/"))

    from transformers import AutoModel

    class ClassToken(fv.Module):
        def __init__(self):
            self.model = AutoModel.from_pretrained(backbone.removeprefix("hf/"))

        def forward(self, images):
            return self.model(images.as_subclass(fv.Tensor)).pooler_output

    body = ClassToken()
    head = fv.create_head(body.model.config.hidden_size, loaders.c, pool=False, concat_pool=False)
    loaders.add_tfms([fv.Normalize.from_stats(*fv.imagenet_stats, cuda=False)], "after_batch")
    return fv.Learner(loaders, fv.nn.Sequential(body, head), splitter=lambda model: list(map(fv.params, model)))


def is_small(files: list[Path]) -> bool:
    from PIL import Image

    return min(Image.open(files[0]).size) <= 64


def shorten_epochs(learn, images: int) -> None:
    """Makes an epoch a random `images` of the training set."""
    loader, everything = learn.dls.train, range(len(learn.dls.train_ds))
    loader.n = images
    loader.get_idxs = lambda: random.sample(everything, images)


def seconds_per_image(learn) -> float:
    from fastai.callback.core import Callback

    moments = []
    shorten_epochs(learn, 5 * BATCH_SIZE)
    timer = Callback(after_batch=lambda self: self.training and moments.append(time.monotonic()))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=[timer])
    return statistics.median(b - a for a, b in pairwise(moments)) / BATCH_SIZE


def fastai_plan(folder: Path, backbone: str, seconds: float, seed: int) -> dict:
    """The image size and the epochs that fill the time, from timed steps. This is not charged to fastai."""
    files, tested = images_in(folder / "train"), len(images_in(folder / "test"))
    start_up = None
    for size in (32,) if is_small(files) else SIZES[::-1]:
        learn = learner(folder, backbone, size, seed)
        start_up = start_up or time.monotonic() - BEGAN
        learn.unfreeze()
        cost = seconds_per_image(learn)
        images = int((seconds - start_up) / cost - tested / 3)
        if size in (32, SIZES[-1]) or images >= FEWEST_EPOCHS * len(files):
            epochs = max(FEWEST_EPOCHS + 1, round(images / len(files)))
            plan = {"size": size, "epochs": epochs - 1, "epoch_images": min(images // epochs, len(learn.dls.train_ds))}
        if images < 1.7 * FEWEST_EPOCHS * len(files):  # The next size costs at least that much more.
            break
    return plan


def fastai(folder: Path, backbone: str, seconds: float, seed: int, plan: str) -> dict:
    settings = json.loads(plan)
    learn = learner(folder, backbone, settings["size"], seed)
    shorten_epochs(learn, settings["epoch_images"])
    with learn.no_bar():
        learn.fine_tune(settings["epochs"])
        probabilities, labels = learn.get_preds(dl=learn.dls.test_dl(images_in(folder / "test"), with_labels=True))
    return {"test_accuracy": float((probabilities.argmax(dim=1) == labels).float().mean()), **settings}


def autogluon(folder: Path, backbone: str, seconds: float, seed: int) -> dict:
    """`time_limit` covers only `fit`, so AutoGluon's start-up and its test come on top."""
    import pandas as pd
    from autogluon.multimodal import MultiModalPredictor

    train, test = (
        pd.DataFrame([{"image": str(file), "label": file.parent.name} for file in images_in(folder / split)])
        for split in ("train", "test")
    )
    chosen = {"model.timm_image.checkpoint_name": backbone.removeprefix("timm/"), "env.num_workers": 0}
    with tempfile.TemporaryDirectory() as scratch:
        predictor = MultiModalPredictor(label="label", path=f"{scratch}/model", presets="medium_quality")
        predictor.fit(train, time_limit=int(seconds), hyperparameters=chosen, seed=seed)
        return {"test_accuracy": float((predictor.predict(test) == test["label"]).mean())}


if __name__ == "__main__":
    command, folder, backbone, seconds, seed, *rest = sys.argv[1:]
    run = {"fastai-plan": fastai_plan, "fastai": fastai, "autogluon": autogluon}[command]
    print("\n" + json.dumps(run(Path(folder), backbone, float(seconds), int(seed), *rest)))
