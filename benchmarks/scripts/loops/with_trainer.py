"""Hugging Face's Trainer, which keeps its last two checkpoints and resumes from the last."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (128, 16))]
arguments = TrainingArguments(
    "out",
    learning_rate=3e-3,
    warmup_steps=4,
    weight_decay=0.1,
    max_grad_norm=0.5,
    data_seed=7,
    save_steps=3,
    save_total_limit=2,
    logging_steps=1,
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train(get_last_checkpoint("out") if os.path.isdir("out") else None)
