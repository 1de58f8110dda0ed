"""A pretrained language model: logits, loss and every gradient. Needs `transformers`.

reprodb record examples/distilgpt2.py --golden /tmp/golden
reprodb check --golden /tmp/golden
"""

import torch
from transformers import AutoModelForCausalLM


def distilgpt2():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", layer_norm_epsilon=1e-5)
    tokens = torch.randint(0, model.config.vocab_size, (2, 32))
    return {
        "model": model.eval(),
        "inputs": {"input_ids": tokens, "labels": tokens, "use_cache": False},
        "loss": lambda output: output.loss,
    }
