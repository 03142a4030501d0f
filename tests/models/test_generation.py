"""A generation loop with a sampler is compiled once, and draws eager's tokens."""

import inspect

import paddle
import pytest

import sotjit
from sotjit.directives import graph_breaks

WORDS = 700


class Talker(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.head = paddle.nn.Embedding(WORDS, 16), paddle.nn.Linear(16, WORDS)
        self.body = paddle.nn.Sequential(
            *(paddle.nn.Identity() for _ in range(graph_breaks.MODEL_LAYERS))
        )

    def forward(self, ids):
        return self.head(self.body(self.table(ids)).mean(1)) * 90

    @paddle.no_grad()
    def generate(self, ids, count):
        assert "ids" in inspect.signature(self.forward).parameters
        for _ in range(count):
            token = sample(self(ids), ids)
            ids = paddle.concat([ids, token], 1)
            if (token == 0).all():
                break
        return ids


def sample(logits, seen):
    repeated = paddle.take_along_axis(logits, seen, 1)
    penalised = paddle.where(repeated < 0, repeated * 1.3, repeated / 1.3)
    probs = paddle.nn.functional.softmax(paddle.put_along_axis(logits, seen, penalised, 1) / 0.8)
    probs = paddle.where(
        probs >= paddle.topk(probs, 50)[0][:, -1:], probs, paddle.zeros_like(probs)
    )
    order = paddle.argsort(probs, descending=True)
    ranked = paddle.take_along_axis(probs, order, 1)
    dropped = (ranked.cumsum(1) - ranked > 0.8).astype("int64")
    places = order + paddle.arange(len(probs)).unsqueeze(1) * WORDS
    dropped = paddle.scatter(dropped.flatten(), places.flatten(), dropped.flatten())
    return paddle.multinomial(probs * (1 - dropped.reshape(probs.shape)).astype("float32"))


@pytest.mark.parametrize("batch", [1, 4])
def test_a_decorated_generate_draws_eagers_tokens_and_stops_translating(batch):
    sotjit.reset()
    paddle.seed(0)
    model = Talker()
    fast = sotjit.symbolic_translate(model.generate)

    def request(length, count):
        results, ids = [], paddle.arange(batch * length).reshape([batch, length])
        with sotjit.record() as report:
            for generate in (model.generate, fast):
                paddle.seed(count)
                results.append((generate(ids, count).tolist(), paddle.rand([]).item()))
        assert results[0] == results[1] and not report.fallbacks
        return report

    reasons = {each.reason for each in request(3, 6).breaks}
    assert graph_breaks.DRIVEN_MODEL.text in reasons and not any("signature" in x for x in reasons)
    request(5, 8)
    assert not request(9, 13).fragments


def test_a_sampler_is_one_graph_with_only_its_draw_left_to_paddle():
    sotjit.reset()
    logits, seen = paddle.randn([2, WORDS]), paddle.to_tensor([[3, 9], [9, 4]])
    report = sotjit.testing.assert_results(sample, logits, seen)
    assert (len(report.graphs), report.breaks, sotjit.stats().eager_ops) == (1, [], 1)


class Deep(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(8, 8)

    def forward(self, x):
        for _ in range(60):
            x = paddle.tanh(self.linear(x))
        return x.mean(0, keepdim=True)


@paddle.no_grad()
def decode(model, x, grows):
    for _ in range(12):
        x = paddle.concat([x, model(x)]) if grows else x + model(x)
    return x


@pytest.mark.parametrize(("grows", "full_graph"), [(True, False), (True, True), (False, False)])
def test_a_loop_is_not_unrolled_if_its_tensors_grow(grows, full_graph, monkeypatch):
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")  # It would run every op while tracing.
    sotjit.reset()
    model, x = Deep(), paddle.randn([3, 8])
    fast = sotjit.symbolic_translate(decode, backend="eager", full_graph=full_graph)
    with sotjit.record() as report:
        assert paddle.equal_all(fast(model, x, grows), decode(model, x, grows))
    copies = sum(len(graph.nodes) for graph in report.graphs) // 120
    assert copies <= 4 if grows and not full_graph else copies >= 12
