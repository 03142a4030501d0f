"""Whole training steps in ordinary Paddle code, with the optimizer inside the decorator."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn, optimizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def training(jit, loss_of, updater, batches=((),), schedule=None, compared=3):
    """Builds a training step. It records its first `losses`, to be compared with eager's."""
    batches = itertools.cycle(batches)

    @jit
    def train(*batch):
        loss = loss_of(*batch)
        loss.backward()
        updater.step()
        updater.clear_grad()
        return loss

    def step():
        loss = train(*next(batches))
        if schedule:
            schedule.step()
        if len(step.losses) < compared:
            step.losses.append(loss)

    step.losses = []
    return step


def dense(activation, widths):
    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        model.extend([nn.Linear(inputs, outputs), activation()])
    return model[:-1]


def regression(jit, model, updater, batch):
    x = paddle.randn([batch, model[0].weight.shape[0]])
    y = paddle.rand([batch, model[-1].weight.shape[1]])
    return training(jit, lambda: F.mse_loss(model(x), y), updater)


def tiny_step(jit):
    model = dense(nn.Tanh, (16, 32, 1))
    return regression(jit, model, optimizer.Momentum(0.01, 0.9, model.parameters()), 32)


def mlp_step(jit):
    model = dense(nn.ReLU, (784, 256, 256, 10))
    return regression(jit, model, optimizer.Adam(parameters=model.parameters()), 64)


def pinn_step(jit):
    """A training step of a physics-informed network for Burgers' equation."""
    model, points = dense(nn.Tanh, (2, 64, 64, 64, 1)), paddle.rand([1024, 2])

    def residual():
        x = points.detach()
        x.stop_gradient = False
        u = model(x)
        slope = paddle.grad(u, x, create_graph=True)[0]
        curvature = paddle.grad(slope[:, 0], x, create_graph=True)[0][:, 0]
        return (slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * curvature - 1).square().mean()

    return training(jit, residual, optimizer.Adam(parameters=model.parameters()))


def tuning(jit, model, loss_of, rate, batches=((),), compared=3):
    schedule, clip = optimizer.lr.PolynomialDecay(rate, 10_000), nn.ClipGradByGlobalNorm(1.0)
    updater = optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clip)
    return training(jit, loss_of, updater, batches, schedule, compared)


def finetune_step(jit):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.1, "gelu", normalize_before=True)
    model = nn.Sequential(nn.Embedding(30000, 256), nn.TransformerEncoder(layer, 4))
    head, ids, labels = nn.Linear(256, 2), paddle.randint(0, 30000, [8, 48]), paddle.arange(8) % 2
    loss_of = lambda: F.cross_entropy(head(model(ids)[:, 0]), labels)
    return tuning(jit, nn.LayerList([model, head]), loss_of, 1e-4)


class MiniLM(nn.Layer):
    def __init__(self, classes):
        super().__init__()
        self.words, self.places = nn.Embedding(30522, 384), nn.Embedding(512, 384)
        self.kinds, self.norm = nn.Embedding(2, 384), nn.LayerNorm(384, 1e-12)
        layer = nn.TransformerEncoderLayer(384, 12, 1536, 0.1, "gelu", 0.1, 0, layer_norm_eps=1e-12)
        self.body, self.head = nn.TransformerEncoder(layer, 6), nn.Linear(384, classes)

    def forward(self, ids):
        x = self.words(ids) + self.places(paddle.arange(ids.shape[1])) + self.kinds.weight[0]
        is_word = (ids != 0).astype("float32")
        x = F.dropout(self.norm(x), 0.1, training=self.training)
        x = self.body(x, (is_word[:, None, None] - 1) * 1e4)
        return self.head((x * is_word[..., None]).sum(1) / is_word.sum(1, keepdim=True))

    def load(self, path):
        from safetensors import safe_open

        parts = {"word_embeddings": self.words, "position_embeddings": self.places}
        parts |= {"token_type_embeddings": self.kinds, "LayerNorm": self.norm}
        parts = {f"embeddings.{name}": part for name, part in parts.items()}
        for number, layer in enumerate(self.body.layers):
            heads = layer.self_attn
            inner = {
                "attention.self.query": heads.q_proj,
                "attention.self.key": heads.k_proj,
                "attention.self.value": heads.v_proj,
                "attention.output.dense": heads.out_proj,
                "attention.output.LayerNorm": layer.norm1,
                "intermediate.dense": layer.linear1,
                "output.dense": layer.linear2,
                "output.LayerNorm": layer.norm2,
            }
            parts |= {f"encoder.layer.{number}.{name}": part for name, part in inner.items()}
        with safe_open(path, "numpy") as file:
            for name, part in parts.items():
                for kind, weight in part.named_parameters():
                    value = file.get_tensor(f"{name}.{kind}")
                    weight.set_value(value.T.copy() if isinstance(part, nn.Linear) else value)


def minilm_step(jit):
    """Fine-tunes all-MiniLM-L6-v2 to classify paragraphs of Python's help, in batches of 16."""
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    names = "assignment", "calls", "formatstrings", "specialnames"
    model = MiniLM(len(names))
    model.load(hf_hub_download(MINILM, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    texts = [(text, k) for k, name in enumerate(names) for text in topics[name].split("\n\n")]
    random, batches = np.random.default_rng(0), []
    for _ in range(30):
        chosen, labels = zip(*(texts[k] for k in random.choice(len(texts), 16)))
        tokenizer.enable_truncation(random.integers(24, 64))
        ids = [encoding.ids for encoding in tokenizer.encode_batch(list(chosen))]
        batches.append((paddle.to_tensor(ids), paddle.to_tensor(labels)))
    loss_of = lambda ids, labels: F.cross_entropy(model(ids), labels)
    return tuning(jit, model, loss_of, 5e-5, batches, compared=20)
