"""The small models that timm tests itself with, and other families at a reduced size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import timm
import torch

from benchmarks.outside.bugs import Built

_SIDE = 64
_PLAIN = {"img_size": _SIDE, "embed_dim": 24, "depth": 2, "num_heads": 2}
_STAGED = {"img_size": _SIDE, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2)}
ENTRIES: dict[str, dict[str, Any]] = {
    "test_byobnet": {},
    "test_convnext": {},
    "test_efficientnet": {},
    "test_efficientnet_evos": {},
    "test_mambaout": {},
    "test_nfnet": {},
    "test_resnet": {},
    "test_vit": {"img_size": _SIDE, "depth": 2},
    "beit_base_patch16_224": _PLAIN,
    "cait_xxs24_224": _PLAIN,
    "deit_tiny_distilled_patch16_224": _PLAIN,
    "eva02_tiny_patch14_224": {**_PLAIN, "embed_dim": 32, "patch_size": 16},
    "xcit_nano_12_p16_224": {**_PLAIN, "embed_dim": 32},
    "swin_tiny_patch4_window7_224": {**_STAGED, "window_size": 4},
    "swinv2_tiny_window8_256": {**_STAGED, "window_size": 4},
}


def samples(entry: str) -> Iterator[Built]:
    model = timm.create_model(entry, pretrained=False, num_classes=10, **ENTRIES[entry])
    yield model.eval(), {"x": torch.randn(2, 3, _SIDE, _SIDE)}
