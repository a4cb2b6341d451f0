"""The hyperparameters of training: those of every trial, and those of each optimizer."""

from hpo.core.hyperparameter import UNSET, Config, Declarations, declare
from hpo.core.hyperparameter import Hyperparameter as H
from hpo.core.trial import AUTO

AUTO_WARMUP_STEPS = 50
"""The longest default warm-up of a trial with `epochs: auto`."""


def _optimizer(lr: float, weight_decay: float, *own: H) -> Declarations:
    return declare(
        H("lr", float, lr, "The peak learning rate.", low=0),
        H("weight_decay", float, weight_decay, "Applies to weights, not to biases or norms.", low=0),
        *own,
    )


_MOMENTUM = H("momentum", float, 0.9, "Decay of the averaged gradient.", low=0, high=0.9999)
_BETAS = (
    H("beta1", float, 0.9, "Decay of the averaged gradient.", low=0, high=0.9999),
    H("beta2", float, 0.999, "Decay of the averaged squared gradient.", low=0, high=0.999999),
)

OPTIMIZERS: dict[str, Declarations] = {
    "adamw": _optimizer(1e-3, 0.05, *_BETAS),
    "adam": _optimizer(1e-3, 0.0, *_BETAS),
    "sgd": _optimizer(0.05, 5e-4, _MOMENTUM),
    "rmsprop": _optimizer(1e-4, 0.0, _MOMENTUM),
    "muon": _optimizer(3e-3, 0.05, _MOMENTUM),
}

TRAINING = declare(
    H("model", str, "vit", "A built-in model, `timm/NAME`, `hf/OWNER/NAME`, or a builder such as `nets.py:build`."),
    H("image_size", int, UNSET, "Side of the network's input; `data.image_size` if unset.", low=4, high=2048),
    H("optimizer", str, "adamw", "The update rule.", choices=tuple(OPTIMIZERS)),
    H(
        "epochs",
        int,
        10,
        "Passes over the training split in a full trial; `auto` fits them to `budget.time`.",
        low=1,
        high=100_000,
        keyword=AUTO,
    ),
    H("batch_size", int, 128, "Images per optimizer step.", low=2),
    H(
        "warmup_epochs",
        float,
        None,
        "Length of the linear warm-up; if unset, a tenth of `epochs`, or with `auto` an epoch of at most 50 steps.",
        low=0,
    ),
    H(
        "schedule",
        str,
        "cosine",
        "How the learning rate falls after warm-up; `step` divides it by 10 at 50% and 75%.",
        choices=("cosine", "linear", "step", "constant"),
    ),
    H(
        "weight_averaging",
        bool,
        None,
        "Validate and keep a moving average of the weights; if unset, only with `epochs: auto`.",
    ),
    H("label_smoothing", float, 0.1, "Fraction of each label spread over all classes.", low=0, high=1),
    H("grad_clip", float, 0.0, "Largest gradient norm; 0 leaves gradients alone.", low=0),
    H(
        "augmentation",
        str,
        "none",
        "`shrink` scales down by up to a quarter and moves, keeping the whole image; `crop` shifts by up to an eighth; "
        "`strong` flips, warps, changes colours and erases a box.",
        choices=("none", "shrink", "crop", "crop_flip", "strong"),
    ),
    H(
        "crop_scale",
        float,
        1.0,
        "Smallest area of a random resized crop of the whole picture; 1 is off.",
        low=0.01,
        high=1,
    ),
    H("hflip", bool, False, "Mirror half of the images from left to right."),
    H("vflip", bool, False, "Mirror half of the images from top to bottom."),
    H("rot90", bool, False, "Turn each image by 0, 1, 2 or 3 quarter turns."),
    H("color_jitter", float, 0.0, "Largest relative change of brightness, contrast and saturation.", low=0, high=1),
    H("mixup", float, 0.0, "Alpha of mixup's Beta distribution; 0 is off.", low=0),
    H("cutmix", float, 0.0, "Alpha of cutmix's Beta distribution; 0 is off.", low=0),
    H(
        "class_weights",
        str,
        "none",
        "`balanced` weighs each class's loss by the inverse of its frequency, or of its odds if multi-label.",
        choices=("none", "balanced"),
    ),
    H(
        "precision",
        str,
        "auto",
        "`auto` mixes in 16-bit arithmetic where the device has hardware for it.",
        choices=("auto", "fp32", "bf16", "fp16"),
    ),
)


def changes_images(config: Config) -> bool:
    """Whether a trial sees an image differently from one epoch to the next."""
    switches = ("hflip", "vflip", "rot90", "color_jitter", "mixup", "cutmix", "patch_dropout")
    return config["augmentation"] != "none" or config["crop_scale"] < 1 or any(map(config.get, switches))


def is_linear_probe(config: Config) -> bool:
    return bool(config.get("fit_head")) and config["freeze"] == 1 and not changes_images(config)
