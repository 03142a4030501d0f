"""train_before.py, changed as its report suggests. It is one graph, compiled once."""

import paddle
import paddle.nn.functional as F

paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(16, 64), paddle.nn.GELU(), paddle.nn.Linear(64, 4))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
x = paddle.randn([256, 16])
labels = x[:, :4].argmax(axis=1)


@paddle.jit.to_static
def compute_loss(x, labels, noise):
    logits = model(x + noise)
    logits = paddle.where(logits.abs().max() > 10, logits / 2, logits)
    loss = F.cross_entropy(logits, labels)
    accuracy = (logits.argmax(axis=1) == labels).astype("float32").mean()
    return loss, accuracy


for step in range(1, 21):
    noise = sum(paddle.randn(x.shape) for _ in range(step)) / step
    loss, accuracy = compute_loss(x, labels, noise)
    print(f"loss {loss.item():.3f}")
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
print(f"accuracy {accuracy.item():.3f}")
