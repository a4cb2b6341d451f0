"""The peers' side of `photos.py`. It runs in the peer's own environment, and imports nothing of hpo.

    python experiments/accuracy/photo_peers.py fastai-plan|fastai-lr-find-plan|script-plan FOLDER BACKBONE SECONDS SEED
    python experiments/accuracy/photo_peers.py fastai|script FOLDER BACKBONE SECONDS SEED PLAN
    python experiments/accuracy/photo_peers.py autogluon FOLDER BACKBONE SECONDS SEED

FOLDER has `train`, `test` and maybe `val`, each with a folder for each class. The peers train on `val` too. The last
line of output is JSON.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

BEGAN = time.monotonic()
SIZES, THUMBNAIL_SIZE = (84, 112, 168, 224), 64
SIZES_IN_16S = (96, 128, 160, 224)
SCRIPT_SIZES = (84, 112, 140, 168, 224)
FEWEST_EPOCHS = 1.5
"""The largest size at which this many epochs fit is used."""
FROZEN_SHARE = 0.25
"""The backbone is frozen for one epoch, or for this share of the time if that is less."""


def images_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*/*") if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".tif"))


def training_images(folder: Path) -> list[Path]:
    return images_in(folder / "train") + images_in(folder / "val")


def test_scores(labels, predicted) -> dict:
    from sklearn.metrics import accuracy_score, balanced_accuracy_score

    return {
        "test_accuracy": accuracy_score(labels, predicted),
        "test_balanced_accuracy": balanced_accuracy_score(labels, predicted),
    }


def feature_extractor(backbone: str):
    """A function of files and a size. It pools the class token, the mean patch and the maximum from four blocks."""
    import numpy as np
    import torch
    from PIL import Image
    from transformers import AutoModel

    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    network = AutoModel.from_pretrained(backbone.removeprefix("hf/")).to(dtype).eval()

    @torch.inference_mode()
    def extract(files: list[Path], size: int):
        squares = np.stack([Image.open(file).convert("RGB").resize((size, size)) for file in files])
        normalised = (squares / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        blocks = network(torch.from_numpy(normalised).to(dtype).movedim(-1, 1), output_hidden_states=True).hidden_states
        pooled = []
        for number in (6, 8, 10, 12):
            class_token, patches = network.layernorm(blocks[number]).float().tensor_split([1], dim=1)
            pooled += [class_token[:, 0], patches.mean(dim=1), patches.amax(dim=1)]
        return torch.cat(pooled, dim=1).numpy()

    return extract


def script_plan(folder: Path, backbone: str, seconds: float, seed: int) -> dict:
    """The largest size at which all images fit the time, less 20 s for the imports and the fit. This is not charged."""
    from timeit import repeat

    extract, files = feature_extractor(backbone), training_images(folder) + images_in(folder / "test")
    for size in reversed(SCRIPT_SIZES):
        if (
            min(repeat(lambda size=size: extract(files[:16], size), number=1, repeat=2)) / 16 * len(files)
            < seconds - 20
        ):
            break
    return {"size": size}


def script(folder: Path, backbone: str, seconds: float, seed: int, plan: str) -> dict:
    """What a practitioner writes in ten minutes: frozen features, and scikit-learn's ridge with balanced classes."""
    import numpy as np
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    extract, size = feature_extractor(backbone), json.loads(plan)["size"]

    def features_and_labels(files: list[Path]):
        batches = [extract(files[first : first + 16], size) for first in range(0, len(files), 16)]
        return np.concatenate(batches), [file.parent.name for file in files]

    head = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(1, 5, 9), class_weight="balanced"))
    head.fit(*features_and_labels(training_images(folder)))
    features, labels = features_and_labels(images_in(folder / "test"))
    return test_scores(labels, head.predict(features)) | {"size": size}


def learner(folder: Path, backbone: str, size: int, seed: int):
    """As fastai's tutorials have it. Validation selects nothing there, so it gets only 2% of the images."""
    import fastai.vision.all as fv

    fv.set_seed(seed)
    files = training_images(folder)
    if is_small(files):  # Crops and warps cost more than they give on thumbnails in so few epochs.
        item, batch = fv.Resize(size), []
    else:
        item, batch = fv.RandomResizedCrop(size, min_scale=0.5), [fv.Flip()]
    loaders = fv.ImageDataLoaders.from_path_func(
        folder,
        files,
        fv.parent_label,
        0.02,
        seed,
        item_tfms=item,
        batch_tfms=batch,
        bs=64 if is_small(files) else 32,
        num_workers=0,
    )
    if backbone.startswith("timm/"):
        options = {"img_size": size} if "vit" in backbone else {}
        return accelerated(fv.vision_learner(loaders, backbone.removeprefix("timm/"), **options))

    from transformers import AutoModel

    class ClassToken(fv.Module):
        def __init__(self):
            self.model = AutoModel.from_pretrained(backbone.removeprefix("hf/"))

        def forward(self, images):
            return self.model(images.as_subclass(fv.Tensor)).pooler_output

    body = ClassToken()
    head = fv.create_head(body.model.config.hidden_size, loaders.c, pool=False, concat_pool=False)
    loaders.add_tfms([fv.Normalize.from_stats(*fv.imagenet_stats, cuda=False)], "after_batch")
    return accelerated(
        fv.Learner(loaders, fv.nn.Sequential(body, head), splitter=lambda model: list(map(fv.params, model)))
    )


def accelerated(learn):
    """Channels last, and bf16 where the CPU has it, as in hpo. fastai's own mixed precision is only for GPUs."""
    import torch

    forward = learn.model.to(memory_format=torch.channels_last).forward

    def mixed_forward(images):
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            return forward(images.as_subclass(torch.Tensor).contiguous(memory_format=torch.channels_last)).float()

    learn.model.forward = mixed_forward
    return learn


def is_small(files: list[Path]) -> bool:
    from PIL import Image

    return min(Image.open(files[0]).size) <= 64


def seconds_per_image(learn) -> tuple[float, float]:
    """The time to train on an image with nothing frozen, and the time to classify one."""
    from fastai.callback.core import Callback

    moments = {True: [], False: []}
    learn.unfreeze()
    learn.dls.train.n = 4 * learn.dls.bs
    with learn.no_bar(), learn.no_logging():
        timer = Callback(after_batch=lambda self: moments[self.training].append(time.monotonic()))
        learn.fit(1, cbs=[timer])
        moments[False].clear()
        learn.get_preds(dl=learn.dls.test_dl(learn.dls.train.items[: 3 * learn.dls.bs]), cbs=[timer])
    training, testing = (min(b - a for a, b in pairwise(moments[each])) / learn.dls.bs for each in (True, False))
    return training, testing


def fastai_plan(folder: Path, backbone: str, seconds: float, seed: int) -> dict:
    """The image size, the time to keep for the test, and the learning rate. This is not charged to fastai."""
    files, tested = training_images(folder), len(images_in(folder / "test"))
    sizes, plan = (THUMBNAIL_SIZE,) if is_small(files) else SIZES_IN_16S if "patch16" in backbone else SIZES, {}
    for size in sizes:
        training, testing = seconds_per_image(learner(folder, backbone, size, seed))
        epochs = (seconds - testing * tested) / (training * len(files))
        if not plan or epochs >= FEWEST_EPOCHS:
            plan = {"size": size, "test_seconds": round(testing * tested, 1)}
        if epochs < 1.5 * FEWEST_EPOCHS:  # The next size costs at least that much more.
            break
    return plan | {"lr": 1e-2 if backbone.startswith("timm/") and "vit" not in backbone else 2e-3}


def fastai_lr_find_plan(folder: Path, backbone: str, seconds: float, seed: int) -> dict:
    """The same plan, with the rate that `lr_find` suggests."""
    plan = fastai_plan(folder, backbone, seconds, seed)
    learn = learner(folder, backbone, plan["size"], seed)
    learn.freeze()
    with learn.no_bar():
        return plan | {"lr": learn.lr_find(show_plot=False).valley}


def fastai(folder: Path, backbone: str, seconds: float, seed: int, plan: str) -> dict:
    """`fine_tune`, with its two one-cycle schedules following the clock, so that it uses exactly its time."""
    from fastai.callback.core import Callback, CancelFitException

    settings = json.loads(plan)
    learn, ends_at = learner(folder, backbone, settings["size"], seed), BEGAN + seconds - settings["test_seconds"]

    class OnTheClock(Callback):
        order, run_valid = 55, False  # Before the callback that sets the learning rate.

        def before_fit(self):
            self.began, self.is_frozen = time.monotonic(), self.n_epoch == 1
            self.seconds = (ends_at - self.began) * (FROZEN_SHARE if self.is_frozen else 1)

        def before_batch(self):
            progress = (time.monotonic() - self.began) / self.seconds
            if progress >= 1:
                raise CancelFitException
            self.learn.pct_train = max(progress, self.iter / self.n_iter if self.is_frozen else 0)

    with learn.no_bar():
        learn.fine_tune(10_000, base_lr=settings["lr"], cbs=[OnTheClock()])
        probabilities, labels = learn.get_preds(dl=learn.dls.test_dl(images_in(folder / "test"), with_labels=True))
    return test_scores(labels, probabilities.argmax(dim=1)) | {"size": settings["size"], "lr": settings["lr"]}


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
        return test_scores(test["label"], predictor.predict(test))


if __name__ == "__main__":
    command, folder, backbone, seconds, seed, *rest = sys.argv[1:]
    plans = {"fastai-plan": fastai_plan, "fastai-lr-find-plan": fastai_lr_find_plan, "script-plan": script_plan}
    run = {**plans, "fastai": fastai, "script": script, "autogluon": autogluon}[command]
    print("\n" + json.dumps(run(Path(folder), backbone, float(seconds), int(seed), *rest)))
