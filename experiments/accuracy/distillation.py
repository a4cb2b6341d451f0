"""What a small backbone gains from a large one's probabilities, if those cost no time at all.

    python -m experiments.accuracy.distillation STUDENT FOLDER...

STUDENT is a timm model. Each FOLDER has `train` and `test`, as `sets.py` lays them out. The teacher is a ridge
head on DINOv2-small, and its probabilities for the training images are cross-validated. The student takes the same
steps with and without them.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from experiments.accuracy.photo_peers import feature_extractor, images_in
from hpo.training.ridge_regression import fit_ridge

SIZE, TEACHER_SIZE = 160, 168
MOST_IMAGES, EPOCHS, BATCH_SIZE, TEMPERATURE = {"train": 2_000, "test": 750}, 4, 32, 2


def read(folder: Path, split: str) -> tuple[list[Path], torch.Tensor]:
    files, classes = images_in(folder / split), sorted(each.name for each in (folder / "train").iterdir())
    files = [files[index] for index in np.random.RandomState(0).permutation(len(files))[: MOST_IMAGES[split]]]
    return files, torch.tensor([classes.index(file.parent.name) for file in files])


def pixels(files: list[Path], student: str) -> torch.Tensor:
    squares = np.stack([Image.open(file).convert("RGB").resize((SIZE, SIZE)) for file in files])
    published = timm.get_pretrained_cfg(student)
    return torch.from_numpy((squares / 255 - published.mean) / published.std).float().movedim(-1, 1)


def teacher_logits(files: list[Path], labels: torch.Tensor, test_files: list[Path]) -> tuple[torch.Tensor, ...]:
    extract = feature_extractor("hf/facebook/dinov2-small")
    train, test = (
        torch.cat([torch.from_numpy(extract(each[at : at + 16], TEACHER_SIZE)) for at in range(0, len(each), 16)])
        for each in (files, test_files)
    )
    head = fit_ridge(train, labels, torch.ones(labels.max() + 1), torch.arange(len(labels)), hold_out_all=True)
    positions, held_out = head.held_out
    return held_out[positions.argsort()], F.linear(test, head.weight, head.bias)


def student_logits(student, images, labels, teacher, test_images) -> torch.Tensor:
    torch.manual_seed(0)
    options, lr = ({"img_size": SIZE}, 2e-4) if "vit" in student else ({}, 1e-3)
    network = timm.create_model(student, True, num_classes=int(labels.max()) + 1, **options)
    network.to(memory_format=torch.channels_last)
    torch.nn.init.zeros_(network.get_classifier().weight)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(labels)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=len(batches), pct_start=0.15)
    for rows in batches:
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(images[rows]).float()
        loss = F.cross_entropy(logits, labels[rows], label_smoothing=0.1 if teacher is None else 0)
        if teacher is not None:
            soft = F.cross_entropy(logits / TEMPERATURE, (teacher[rows] / TEMPERATURE).softmax(dim=1))
            loss = (loss + TEMPERATURE**2 * soft) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return torch.cat([network.eval()(batch) for batch in test_images.split(BATCH_SIZE)])


if __name__ == "__main__":
    print("| Images | Teacher | Student | Distilled |\n|---|--:|--:|--:|")
    student, *folders = sys.argv[1:]
    for folder in map(Path, folders):
        (files, labels), (test_files, test_labels) = read(folder, "train"), read(folder, "test")
        taught, tested = teacher_logits(files, labels, test_files)
        images, test_images = pixels(files, student), pixels(test_files, student)
        outputs = [tested, *(student_logits(student, images, labels, each, test_images) for each in (None, taught))]
        scores = (f"{(logits.argmax(dim=1) == test_labels).float().mean():.1%}" for logits in outputs)
        print("", folder.name, *scores, "", sep=" | ", flush=True)
