"""A training script with three avoidable breaks and a storm of recompiles."""

import numpy as np
import paddle
import paddle.nn.functional as F

paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(16, 64), paddle.nn.GELU(), paddle.nn.Linear(64, 4))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
x = paddle.randn([256, 16])
labels = x[:, :4].argmax(axis=1)


@paddle.jit.to_static
def compute_loss(x, labels, step):
    logits = model(x + paddle.add_n([paddle.randn(x.shape) for _ in range(step)]) / step)
    if logits.abs().max() > 10:
        logits = logits / 2
    loss = F.cross_entropy(logits, labels)
    accuracy = np.mean(logits.numpy().argmax(axis=1) == labels.numpy())
    print(f"loss {loss.item():.3f}")
    return loss, accuracy


for step in range(1, 21):
    loss, accuracy = compute_loss(x, labels, step)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
print(f"accuracy {accuracy:.3f}")
