"""The manual's recipe for paddleformers' Trainer. Run with `tox -e zoo`."""

import importlib.util
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import sotjit

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("paddleformers") is None, reason="the zoo is not installed"
)


def train(is_compiled, folder):
    model = runpy.run_path(str(Path(__file__).with_name("models.py")))["ready"]("pf_llama")[0]
    from paddleformers.trainer import Trainer, TrainingArguments

    paddle.device.synchronize = lambda: None  # The Trainer calls it, and on a CPU it raises.
    ids = np.random.default_rng(0).integers(3, 100, (48, 12))
    settings = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=12)
    settings |= dict(learning_rate=1e-3, logging_steps=1, save_strategy="no", report_to=[])
    arguments = TrainingArguments(folder, device="cpu", amp_master_grad=False, **settings)
    optimizer = paddle.optimizer.AdamW(
        schedule := paddle.optimizer.lr.CosineAnnealingDecay(1e-3, 12),
        parameters=model.parameters(),
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
    )
    data = [dict(input_ids=row, labels=row) for row in ids]
    trainer = Trainer(model, args=arguments, train_dataset=data, optimizers=(optimizer, schedule))
    if is_compiled:
        trainer.training_step = sotjit.symbolic_translate(trainer.training_step)
        optimizer.step = sotjit.symbolic_translate(optimizer.step)
    with sotjit.record() as report:
        loss = trainer.train().training_loss
    print(report)
    figures = [loss, *(float(weight.abs().sum()) for weight in model.parameters())]
    Path(folder, "result.json").write_text(json.dumps([figures, vars(sotjit.stats())]))


def test_the_trainer_follows_eager(tmp_path):
    results = []
    for flag in ("", "compiled"):
        command = [sys.executable, __file__, flag, tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        results.append(json.loads((tmp_path / "result.json").read_text()))
    (expected, _), (figures, stats) = results
    np.testing.assert_allclose(figures, expected, 1e-4)
    assert stats["native_ops"] > 0 and stats["fallbacks"] == 0 and stats["breaks"] <= 2


if __name__ == "__main__":
    train(*sys.argv[1:])
