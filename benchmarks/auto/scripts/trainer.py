"""Trains a small Llama with paddleformers' Trainer."""

import sys
import tempfile
from pydoc_data.topics import topics

import numpy as np
import paddle
from paddleformers.trainer import Trainer, TrainingArguments
from paddleformers.transformers.llama import LlamaConfig, LlamaForCausalLM

STEPS = max(int(100 * float(sys.argv[1])), 1)  # The argument is a share of the full run.
paddle.seed(0)
paddle.device.synchronize = lambda: None  # The Trainer calls it, and on a CPU it raises.


def padded(rows: list[dict[str, bytes]]) -> dict[str, paddle.Tensor]:
    longest = max(len(row["input_ids"]) for row in rows)
    ids = np.array([[*row["input_ids"].ljust(longest, b"\0")] for row in rows])
    labels = np.where(ids == 0, -100, ids)
    return {"input_ids": paddle.to_tensor(ids[:, :-1]), "labels": paddle.to_tensor(labels[:, 1:])}


lines = (line.strip().encode() for name in sorted(topics) for line in topics[name].splitlines())
data = [{"input_ids": line[:100]} for line in lines if len(line) > 20]
sizes = dict(vocab_size=256, hidden_size=256, intermediate_size=768, num_hidden_layers=4)
heads = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64)
model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, fuse_rms_norm=False, use_cache=False))
settings = dict(per_device_train_batch_size=8, max_steps=STEPS, learning_rate=5e-4)
settings |= dict(logging_steps=10, save_strategy="no", report_to=[], disable_tqdm=True)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, device="cpu", amp_master_grad=False, **settings)
    trainer = Trainer(model, args=arguments, train_dataset=data, data_collator=padded)
    loss = trainer.train().training_loss
print([loss, *(entry["loss"] for entry in trainer.state.log_history if "loss" in entry)])
