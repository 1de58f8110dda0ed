"""The model families of torchvision, built from their own classes at a reduced size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torchvision import models
from torchvision.models import convnext, efficientnet, regnet, resnet, swin_transformer, vgg

from benchmarks.outside.bugs import Built

_SWIN = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "num_classes": 10}


def _resnet(block: Any, **arguments: int) -> nn.Module:
    """Its first stage, since the widths of the others are fixed."""
    model = models.ResNet(block, [2, 1, 1, 1], **arguments)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64 * block.expansion, 10)
    return model


ENTRIES: dict[str, Callable[[], nn.Module]] = {
    "resnet": lambda: _resnet(resnet.BasicBlock),
    "resnext": lambda: _resnet(resnet.Bottleneck, groups=4, width_per_group=4),
    "vgg": lambda: vgg.make_layers([8, "M", 16, "M", 16, "M"], batch_norm=True),
    "squeezenet": lambda: models.squeezenet1_1(num_classes=10).features[:8],
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=10),
    "mobilenet_v2": lambda: models.MobileNetV2(10, 1.0, [[1, 8, 1, 1], [4, 16, 2, 2]]),
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=10, width_mult=0.25),
    "mnasnet": lambda: models.MNASNet(0.1, 10),
    "shufflenet": lambda: models.ShuffleNetV2([2, 2, 2], [8, 16, 24, 32, 48], 10),
    "efficientnet": lambda: models.EfficientNet(
        [
            efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 1),
            efficientnet.MBConvConfig(4, 3, 2, 8, 16, 2),
        ],
        dropout=0.2,
        num_classes=10,
    ),
    "regnet": lambda: models.RegNet(
        regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25), 10
    ),
    "convnext": lambda: models.ConvNeXt(
        [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 2)], num_classes=10
    ),
    # Its head starts as zeros, which would hide all the rest.
    "vit": lambda: _with_head(models.VisionTransformer(64, 16, 2, 2, 24, 48)),
    "swin": lambda: models.SwinTransformer([4, 4], window_size=[4, 4], **_SWIN),
    "swin_v2": lambda: models.SwinTransformer(
        [4, 4],
        window_size=[4, 4],
        block=swin_transformer.SwinTransformerBlockV2,
        downsample_layer=swin_transformer.PatchMergingV2,
        **_SWIN,
    ),
    "maxvit": lambda: models.MaxVit((64, 64), 8, 4, [16, 32], [1, 1], 8, 0.0, num_classes=10),
}


def _with_head(model: Any) -> nn.Module:
    model.heads = nn.Linear(model.hidden_dim, 10)
    return model


def samples(entry: str) -> Iterator[Built]:
    yield ENTRIES[entry]().eval(), (torch.randn(2, 3, 64, 64),)
