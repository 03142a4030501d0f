"""The steps of paddle_steps.py in JAX with Optax, and their worker process."""

import itertools
import os
import sys

if __name__ == "__main__":  # JAX has no setting for its number of threads.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(os.environ["OMP_NUM_THREADS"])])

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import worker

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RANDOM.standard_normal(shape), "float32")


def linear(inputs, outputs):
    return normal(inputs, outputs) / inputs**0.5, jnp.zeros(outputs)


def apply(layer, x):
    return x @ layer[0] + layer[1]


def training(jit, weights, updater, loss_of, *batch, key=None):
    def train(weights, state, key, *batch):
        key, *keys = (None,) if key is None else jax.random.split(key)
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch, *keys)
        changes, state = updater.update(gradients, state, weights)
        return loss, optax.apply_updates(weights, changes), state, key

    compiled, carried = jit(train, donate_argnums=(0, 1)), [weights, updater.init(weights), key]

    def step():
        loss, *carried[:] = compiled(*carried, *batch)
        jax.block_until_ready(loss)
        return []

    return step


def dense(activation, layers, x):
    for layer in layers[:-1]:
        x = activation(apply(layer, x))
    return apply(layers[-1], x)


def regression(jit, activation, widths, updater, batch):
    layers = [linear(*sizes) for sizes in itertools.pairwise(widths)]
    loss_of = lambda layers, x, y: jnp.mean((dense(activation, layers, x) - y) ** 2)
    data = normal(batch, widths[0]), normal(batch, widths[-1])
    return training(jit, layers, updater, loss_of, *data)


def tiny_step(jit):
    return regression(jit, jnp.tanh, (16, 32, 1), optax.sgd(0.01, 0.9), 32)


def mlp_step(jit):
    return regression(jit, jax.nn.relu, (784, 256, 256, 10), optax.adam(1e-3), 64)


def pinn_step(jit):
    def residual(layers, x):
        u = lambda x: dense(jnp.tanh, layers, x)[:, 0]
        slope = jax.grad(lambda x: u(x).sum())
        curvature = jax.grad(lambda x: slope(x)[:, 0].sum())(x)[:, 0]
        return jnp.mean((slope(x)[:, 1] + u(x) * slope(x)[:, 0] - 0.01 * curvature - 1) ** 2)

    layers = [linear(*sizes) for sizes in itertools.pairwise((2, 64, 64, 64, 1))]
    return training(jit, layers, optax.adam(1e-3), residual, normal(1024, 2))


def finetune_step(jit):
    def encode(block, x, keys):
        def dropout(x):
            return jnp.where(jax.random.bernoulli(next(keys), 0.9, x.shape), x / 0.9, 0)

        norms = [lambda x, w=w: jax.nn.standardize(x) * w[0] + w[1] for w in block["norms"]]
        q, k, v = (apply(w, norms[0](x)).reshape(8, 48, 4, 64) for w in block["attention"][:3])
        weights = dropout(jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        x += dropout(apply(block["attention"][3], mixed))
        hidden = dropout(jax.nn.gelu(apply(block["up"], norms[1](x)), approximate=False))
        return x + dropout(apply(block["down"], hidden))

    def loss_of(model, ids, labels, key):
        x, keys = model["table"][ids], iter(jax.random.split(key, 16))
        for block in model["blocks"]:
            x = encode(block, x, keys)
        scores = apply(model["head"], x[:, 0])
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    blocks = [
        {
            "attention": [linear(256, 256) for _ in range(4)],
            "norms": [(jnp.ones(256), jnp.zeros(256)) for _ in range(2)],
            "up": linear(256, 1024),
            "down": linear(1024, 256),
        }
        for _ in range(4)
    ]
    model = {"table": normal(30000, 256), "blocks": blocks, "head": linear(256, 2)}
    adamw = optax.adamw(optax.linear_schedule(1e-4, 0, 10_000))
    updater = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    batch = jnp.asarray(RANDOM.integers(0, 30000, (8, 48))), jnp.arange(8) % 2
    return training(jit, model, updater, loss_of, *batch, key=jax.random.key(0))


if __name__ == "__main__":
    worker.serve({"jax": jax.jit}, sys.modules[__name__])
