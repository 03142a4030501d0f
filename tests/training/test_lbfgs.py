"""L-BFGS under the decorator: the closure is one graph, and the step follows Paddle's own."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import LBFGS

import sotjit
from sotjit.lbfgs import Step

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")
SEARCHES = [None, "strong_wolfe"]
LOSSES = {
    "valley": lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() / 100,
    "ripples": lambda x: (x * x / 10 + paddle.sin(3 * x)).sum(),
    "kinks": lambda x: (x - 0.3).abs().sum(),
    "slope": lambda x: -x.sum(),
    "bowl": lambda x: (x * x).sum(),
}


@pytest.fixture
def own_steps(monkeypatch):
    """A list that gets an item for each step that sotjit takes itself."""
    taken, run = [], Step.run
    monkeypatch.setattr(Step, "run", sotjit_frame(lambda step: taken.append(1) or run(step)))
    return taken


def sotjit_frame(function):
    """Have the frame hook skip a function, as it does sotjit's own."""
    function.__code__ = function.__code__.replace(co_filename=sotjit.__file__)
    return function


class Problem:
    """A loss of some tensors, with a log of all that each call of the closure can see."""

    def __init__(self, loss, seed=0, dtype="float64", sizes=(1, 70), cls=LBFGS, **settings):
        rng = np.random.default_rng(seed)
        shapes = [[], *([n, 1] for n in sizes)]
        self.weights = [
            paddle.to_tensor(rng.normal(size=shape), dtype, stop_gradient=False) for shape in shapes
        ]
        self.unused = paddle.to_tensor([1, 2], dtype, stop_gradient=False)
        self.optimizer = cls(parameters=[*self.weights, self.unused], **settings)
        self.loss, self.log = loss, []

    @sotjit.disable
    def closure(self):
        state, x = self.optimizer.state, paddle.concat([w.reshape([-1]) for w in self.weights])
        self.log.append([state["n_iter"], state["func_evals"], self.unused.inplace_version])
        self.optimizer.clear_grad()
        loss = self.loss(x)
        loss.backward()
        return loss

    def step(self):
        return self.optimizer.step(self.closure)

    def result(self):
        return [self.log, self.weights, self.unused, self.optimizer.state_dict()]


def assert_alike(actual, expected, tolerance):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(expected, paddle.Tensor):
        facts = [(x.shape, x.dtype, x.stop_gradient) for x in (actual, expected)]
        assert facts[0] == facts[1]
        scale = 1 + np.nan_to_num(abs(expected.numpy())).max()
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=tolerance * scale)
    elif isinstance(expected, str):
        assert actual == expected
    elif expected is not None:
        assert actual == pytest.approx(expected, tolerance, tolerance, nan_ok=True)


def follow(make, steps=3, tolerance=1e-6, between=lambda problem: None):
    eager, compiled = make(), make()
    step = sotjit.symbolic_translate(compiled.step)
    for _ in range(steps):
        assert_alike(step(), eager.step(), tolerance)
        assert_alike(compiled.result(), eager.result(), tolerance)
        between(eager), between(compiled)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("rate", [1, 0.013, 7.0])
def test_steps_and_state_follow_eager(search, loss, rate, own_steps):
    settings = dict(line_search_fn=search, learning_rate=rate, max_iter=3, history_size=4)
    steps = 1 if search and loss == "kinks" else 2  # Rounding decides the side of a kink.
    for seed in range(3):
        follow(lambda seed=seed: Problem(LOSSES[loss], seed, max_eval=30, **settings), steps)
    assert len(own_steps) == 3 * steps


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("size", [1, 13, 64, 1000])
def test_float32_follows_eager_at_any_size(search, size, own_steps):
    settings = dict(line_search_fn=search, max_iter=2, max_eval=9, learning_rate=0.5)
    follow(lambda: Problem(LOSSES["valley"], 0, "float32", [size], **settings), 3, 2e-3)
    assert len(own_steps) == 3


@pytest.mark.parametrize("search", SEARCHES)
def test_a_nan_spreads_as_in_eager(search, own_steps):
    follow(lambda: Problem(lambda x: x.sqrt().sum(), line_search_fn=search, max_iter=2), 2)
    assert own_steps


def test_eager_and_compiled_steps_share_their_state(own_steps):
    eager, mixed = (
        Problem(LOSSES["valley"], line_search_fn="strong_wolfe", max_iter=2) for _ in "ab"
    )
    for step in [mixed.step, sotjit.symbolic_translate(mixed.step)] * 3:
        assert_alike(step(), eager.step(), 1e-6)
        mixed.optimizer.state = copy.deepcopy(mixed.optimizer.state)
    assert_alike(mixed.result(), eager.result(), 1e-6)
    assert len(own_steps) == 3


def test_the_state_may_be_cleared_between_steps(own_steps):
    make = lambda: Problem(LOSSES["valley"], max_iter=3)
    follow(make, between=lambda problem: problem.optimizer.state.clear())
    assert len(own_steps) == 3


@pytest.mark.parametrize("search", SEARCHES)
def test_a_closure_may_change_the_parameters(search, own_steps):
    class Clipped(Problem):
        @sotjit.disable
        def closure(self):
            with paddle.no_grad():
                self.weights[1].clip_(-0.5, 0.5)
                self.weights[2].data = self.weights[2].clip(-1, 1)
            return super().closure()

    follow(lambda: Clipped(LOSSES["valley"], line_search_fn=search, max_iter=3), 2)
    assert len(own_steps) == 2


def test_an_error_in_the_closure_leaves_what_eager_leaves(own_steps):
    def make():
        loss = lambda x: LOSSES["valley"](x) if len(problem.log) < 3 else {}["stop"]
        problem = Problem(loss, line_search_fn="strong_wolfe")
        return problem

    eager, compiled = make(), make()
    for step in eager.step, sotjit.symbolic_translate(compiled.step):
        with pytest.raises(KeyError, match="stop"):
            step()
    assert_alike(compiled.weights, eager.weights, 1e-9)
    assert compiled.log == eager.log and paddle.is_grad_enabled() and own_steps


class Counting(LBFGS):
    def step(self, closure):
        self.state["steps"] = self.state.get("steps", 0) + 1
        return super().step(closure=closure)


class Damped(LBFGS):
    def _add_grad(self, alpha, direction):
        super()._add_grad(alpha / 2, direction)


@pytest.mark.parametrize(("cls", "taken"), [(Counting, 3), (Damped, 0)])
def test_a_subclass_keeps_its_overrides(cls, taken, own_steps):
    follow(lambda: Problem(LOSSES["valley"], cls=cls, max_iter=3))
    assert len(own_steps) == taken


def test_a_patched_line_search_is_kept(monkeypatch, own_steps):
    monkeypatch.setattr(paddle.optimizer.lbfgs, "_cubic_interpolate", lambda *a, **k: 0.01)
    follow(lambda: Problem(LOSSES["valley"], line_search_fn="strong_wolfe", max_iter=2), 1)
    assert not own_steps


def test_an_unknown_line_search_raises_paddles_error():
    with pytest.raises(RuntimeError, match="only 'strong_wolfe'"):
        sotjit.symbolic_translate(Problem(LOSSES["bowl"], line_search_fn="armijo").step)()


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("cls", [LBFGS, Damped])
def test_the_closure_is_one_native_graph_for_any_length_of_history(search, cls):
    def train(decorate):
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = cls(0.2, 2, 5, line_search_fn=search, parameters=model.parameters())

        @decorate
        def step(x):
            def closure():
                optimizer.clear_grad()
                loss = (model(x) - paddle.sin(3 * x)).square().mean()
                loss.backward()
                return loss

            return optimizer.step(closure)

        return [step(paddle.linspace(-1, 1, 16)[:, None]).item() for _ in range(4)]

    sotjit.reset()
    with sotjit.record() as report:
        losses = train(sotjit.symbolic_translate)
    np.testing.assert_allclose(losses, train(lambda step: step), 1e-3)
    closures = [graph for graph in report.graphs if graph.nodes[-1].name == "gradients"]
    assert len(closures) == 2, report  # The first call finds no gradients to clear.
    assert cls is Damped or (len(report.graphs), sotjit.stats().eager_ops) == (2, 0)


class Unusual(Problem):
    """A problem whose closure passes its loss through `last_step`."""

    def __init__(self, last_step):
        super().__init__(LOSSES["valley"], max_iter=5, max_eval=20, learning_rate=0.1)
        self.last_step = last_step

    def step(self):
        try:
            return self.optimizer.step(sotjit.disable(lambda: self.last_step(self, self.closure())))
        except (AttributeError, KeyError) as error:
            return repr(error)


def returns_a_number(problem, loss):
    return loss.item()


def raises(problem, loss):
    if len(problem.log) == 4:
        raise KeyError
    return loss


def resets_the_state(problem, loss):
    if len(problem.log) == 4:
        problem.optimizer.state.pop("al")
    return loss


@pytest.mark.parametrize("last_step", [returns_a_number, raises, resets_the_state])
def test_an_unusual_closure_leaves_eagers_state(last_step, own_steps):
    follow(lambda: Unusual(last_step), steps=1)
    assert own_steps
