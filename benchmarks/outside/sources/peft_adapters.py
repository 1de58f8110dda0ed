"""The adapters of peft, each on the same small Llama."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers

from benchmarks.outside.bugs import Built

_ON = {"target_modules": ["q_proj", "v_proj"]}
_PROMPT = {"num_virtual_tokens": 3}
ENTRIES: dict[str, tuple[str, dict[str, Any]]] = {
    "lora": ("LoraConfig", {**_ON, "r": 4}),
    "dora": ("LoraConfig", {**_ON, "r": 4, "use_dora": True}),
    "adalora": ("AdaLoraConfig", {**_ON, "init_r": 4, "target_r": 2, "total_step": 10}),
    "loha": ("LoHaConfig", {**_ON, "r": 4}),
    "lokr": ("LoKrConfig", {**_ON, "r": 4}),
    "ia3": ("IA3Config", {}),
    "oft": ("OFTConfig", {**_ON, "r": 0, "oft_block_size": 8}),
    "hra": ("HRAConfig", {**_ON, "r": 4}),
    "vera": ("VeraConfig", {**_ON, "r": 4}),
    "vblora": ("VBLoRAConfig", {**_ON, "num_vectors": 8, "vector_length": 8}),
    "fourierft": ("FourierFTConfig", {**_ON, "n_frequency": 16}),
    "ln_tuning": ("LNTuningConfig", {}),
    "prompt_tuning": ("PromptTuningConfig", _PROMPT),
    "prefix_tuning": ("PrefixTuningConfig", _PROMPT),
    "p_tuning": ("PromptEncoderConfig", {**_PROMPT, "encoder_hidden_size": 16}),
}


def samples(entry: str) -> Iterator[Built]:
    kind, arguments = ENTRIES[entry]
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    adapter = getattr(peft, kind)(task_type="CAUSAL_LM", **arguments)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter).eval()
    # A new adapter adds nothing to its model, so move it as training would.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    yield model, {"input_ids": torch.randint(64, (2, 8))}
