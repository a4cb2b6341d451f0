"""Translates other training scripts' names for hyperparameters, values and metrics into hpo's."""

import re
from typing import Any

from hpo.models.architectures import FAMILIES, MODELS, TIMM, TIMM_PREFIX
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING

DATA_KEYS = ("dataset", "image_size")
"""Names that a W&B sweep lists as parameters, but that belong in the `data` section of an hpo sweep file."""


def plain(word: object) -> str:
    """Drops case and punctuation, so that `batch-size`, `batch_size` and `BatchSize` compare equal."""
    return re.sub(r"[\W_]+", "", str(word).casefold())


def _alias_table(**aliases: str) -> dict[str, str]:
    """Maps each keyword, and each of its space-separated aliases, to that keyword."""
    return {plain(word): name for name, words in aliases.items() for word in (name, *words.split())}


_DECLARED = (TRAINING, TIMM, *OPTIMIZERS.values(), *FAMILIES.values())
_NAMES = {plain(name): name for declarations in _DECLARED for name in declarations} | _alias_table(
    model="arch architecture model_name model_type net network backbone",
    optimizer="opt optim optimiser optimizer_name optimizer_type",
    lr="learning_rate base_lr max_lr init_lr initial_lr peak_lr",
    backbone_lr="lr_backbone backbone_learning_rate",
    weight_decay="wd l2",
    beta1="adam_beta1",
    beta2="adam_beta2",
    epochs="epoch n_epochs num_epochs max_epochs num_train_epochs",
    batch_size="bs batch train_batch_size per_device_train_batch_size batch_size_train train_bs",
    schedule="scheduler sched lr_schedule lr_scheduler lr_scheduler_type",
    label_smoothing="smoothing label_smoothing_factor",
    grad_clip="clip_grad clip_grad_norm gradient_clip gradient_clip_val gradient_clipping max_grad_norm",
    augmentation="aug augment data_augmentation",
    mixup="mixup_alpha",
    cutmix="cutmix_alpha",
    dim="d_model embed_dim embedding_dim emb_dim hidden_dim hidden_size",
    depth="num_layers n_layers n_layer num_blocks n_blocks num_hidden_layers",
    heads="n_heads n_head num_heads num_attention_heads",
    dim_head="head_dim d_head",
    patch_size="patch",
    mlp_dim="d_ff ff_dim ffn_dim dim_feedforward intermediate_size mlp_size",
    dropout="drop drop_rate dropout_rate dropout_prob dropout_p",
    attention_dropout="attn_dropout attn_drop attn_drop_rate",
    projection_dropout="proj_drop proj_drop_rate",
    embedding_dropout="emb_dropout embed_dropout",
    drop_path="drop_path_rate stochastic_depth",
    batch_norm="use_batch_norm use_bn",
    dataset="dataset_name",
    image_size="img_size input_size resolution",
)
_VALUES = {
    "model": {plain(name): name for name in MODELS}
    | {plain(f"{name}_bn"): name for name in MODELS if name.startswith("vgg")}
    | _alias_table(
        vit="vision_transformer transformer", vit_tiny="vit_ti", vit_small="vit_s", vit_base="vit_b vit_b_16"
    ),
    "optimizer": {plain(name): name for name in OPTIMIZERS},
    "schedule": _alias_table(
        cosine="cos cosine_annealing CosineAnnealingLR",
        linear="LinearLR",
        step="StepLR multistep MultiStepLR",
        constant="none",
    ),
    "augmentation": _alias_table(none="false no off", crop_flip="true yes on"),
    "dataset": _alias_table(mnist="", fashion_mnist="fmnist", cifar10="", cifar100="", svhn=""),
}


def parameter_name(path: str) -> str | None:
    """hpo's name for a dotted W&B parameter name, or None if there is none.

    The longest known suffix wins: `train.backbone.lr` is tried first, then `backbone.lr`, then `lr`.
    """
    steps = path.split(".")
    if len(steps) > 1 and plain(steps[-1]) in ("name", "type", "kind"):
        steps.pop()
    endings = (plain("".join(steps[start:])) for start in range(len(steps)))
    return next((_NAMES[ending] for ending in endings if ending in _NAMES), None)


def is_exact(path: str, name: str) -> bool:
    """Whether a dotted W&B name ends in hpo's own name for the parameter, and not in an alias."""
    return plain(path.rpartition(".")[2]) == plain(name)


def value_of(name: str, value: Any) -> Any:
    """hpo's spelling of a value of the parameter `name`. An unknown value is returned unchanged."""
    if name == "model" and plain(value) not in _VALUES[name] and isinstance(value, str) and ":" not in value:
        from hpo.models.backbones import timm_models  # It imports torch, so only where no built-in model is meant.

        spellings = (value.strip(), value.strip().lower().replace("-", "_"))
        return next((TIMM_PREFIX + each for each in spellings if timm_models.is_model(each)), value)
    return _VALUES.get(name, {}).get(plain(value), value)


def metric_name(name: object) -> str | None:
    """The hpo metric that a W&B metric's name suggests, or None if there is none, as for top-3 accuracy."""
    text = plain(name)
    if rank := re.search(r"(?:top|acc(?:uracy)?)([2-9]\d*|1\d+)", text):
        return "val_top5_accuracy" if rank[1] == "5" else None
    patterns = {"val_average_precision": "averageprecision|auprc|prauc|aucpr|map$", "val_auc": "auc|auroc"}
    patterns |= {"val_loss": "loss", "val_f1": "f1", "val_balanced_accuracy": "bal.*acc", "val_accuracy": "acc|top1"}
    return next((metric for metric, pattern in patterns.items() if re.search(pattern, text)), None)
