"""x-transformers with its defaults, and with two common sets of options."""

from typing import Any

import torch
from x_transformers import x_transformers as library  # type: ignore[import-not-found]


def _model(kind: Any, **options: Any) -> Any:
    # Rotary embeddings there need at least 32 dimensions in a head.
    layers = kind(dim=32, depth=2, heads=2, attn_dim_head=32, **options)
    return library.TransformerWrapper(num_tokens=50, max_seq_len=16, attn_layers=layers).eval()


def decoder() -> dict[str, Any]:
    return {"model": _model(library.Decoder), "inputs": (torch.randint(50, (2, 12)),)}


def rotary_rmsnorm() -> dict[str, Any]:
    options = {"rotary_pos_emb": True, "use_rmsnorm": True, "ff_glu": True, "ff_swish": True}
    return {"model": _model(library.Decoder, **options), "inputs": (torch.randint(50, (2, 12)),)}


def masked_encoder() -> dict[str, Any]:
    model = _model(library.Encoder, pre_norm=False, rel_pos_bias=True)
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    return {"model": model, "inputs": {"x": torch.randint(50, (2, 12)), "mask": mask}}
