"""Training as a competent user writes it without hpo: timm or torchvision, a DataLoader, and fused AdamW."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, SequentialSampler, TensorDataset
from torchvision.transforms import v2


class Images(Dataset):
    """Holds uint8 tensors in memory, so that nothing is decoded."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, mean: list, std: list, *, crop_flip: bool) -> None:
        self.pixels, self.labels = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous(), labels.tolist()
        side = pixels.shape[1]
        augmentation = [v2.RandomCrop(side, side // 8, padding_mode="edge"), v2.RandomHorizontalFlip()]
        self.transform = v2.Compose(
            [*augmentation * crop_flip, v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std, inplace=True)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.pixels[index]), self.labels[index]


def normalised(arrays: dict, split: str) -> TensorDataset:
    """Without augmentation, a split can be converted once and for all."""
    mean, std = (torch.tensor(255 * arrays[name], dtype=torch.float32) for name in ("mean", "std"))
    images = torch.tensor(arrays[f"{split}_pixels"], dtype=torch.float32).sub_(mean).div_(std)
    return TensorDataset(images.permute(0, 3, 1, 2), torch.tensor(arrays[f"{split}_labels"]))


def batches(dataset: TensorDataset, size: int, *, shuffle: bool = False) -> DataLoader:
    """Indexes a whole batch at once, which is a DataLoader's fastest way over tensors."""
    order = (RandomSampler if shuffle else SequentialSampler)(dataset)
    return DataLoader(dataset, batch_size=None, sampler=BatchSampler(order, size, drop_last=False))


def model_for(config: dict, *, image_size: int, channels: int, classes: int, fused: bool = True) -> nn.Module:
    """Without `fused`, timm computes attention as plain matrix products, which is faster in bf16 on a CPU."""
    if config["model"] == "vit":
        from timm.layers import set_fused_attn
        from timm.models.vision_transformer import VisionTransformer

        set_fused_attn(fused)
        return VisionTransformer(
            img_size=image_size,
            in_chans=channels,
            num_classes=classes,
            patch_size=config["patch_size"],
            embed_dim=config["dim"],
            depth=config["depth"],
            num_heads=config["heads"],
            mlp_ratio=config["mlp_ratio"],
            proj_drop_rate=config["dropout"],
            pos_drop_rate=config["dropout"],
        )
    import torchvision

    # With the stem and the head that are usual at 32 px, which are also ours.
    if config["model"] == "resnet18":
        model = torchvision.models.resnet18(num_classes=classes)
        model.conv1, model.maxpool = nn.Conv2d(channels, 64, 3, padding=1, bias=False), nn.Identity()
        return model
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["A"], batch_norm=True)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def adamw(model: nn.Module, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    from timm.optim import param_groups_weight_decay

    return torch.optim.AdamW(param_groups_weight_decay(model, weight_decay, model.no_weight_decay()), lr, fused=True)


def warm_cosine(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    """A tenth of the steps warm up and the rest follow a cosine, as in hpo's default."""
    return torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [group["lr"] for group in optimizer.param_groups], steps, pct_start=0.1, cycle_momentum=False
    )


def train_epoch(
    model: nn.Module, loader: DataLoader, optimizer, schedule=None, *, bf16: bool, layout=torch.preserve_format
) -> float:
    device = next(model.parameters()).device
    model.train()
    total = torch.zeros((), device=device)
    for images, labels in loader:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            logits = model(images.to(device, non_blocking=True, memory_format=layout))
            loss = F.cross_entropy(logits, labels.to(device, non_blocking=True), label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if schedule:
            schedule.step()
        total += loss.detach()
    return total.item() / len(loader)


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader, *, bf16: bool = False) -> float:
    model.eval()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        return sum((model(images).argmax(1) == labels).sum().item() for images, labels in loader) / len(loader.dataset)
