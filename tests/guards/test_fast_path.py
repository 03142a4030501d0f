"""A checklist that has passed skips what it knows, and still sees every change."""

import contextlib
import sys
import types

import paddle
import pytest

import sotjit
from sotjit.paddle_compat import fields

SOURCE = """
class Scaler:
    factor = 2
    def apply(self, x): return library.helper(x) * self.factor + OFFSET
def make(gain):
    def helper(x, shift=1000, *, power=1): return x**power * gain + shift + abs(-1)
    return helper
OFFSET = 0
"""
CHANGES = [
    "library.OFFSET = 5",
    "library.helper = library.make(7)",
    "library.helper.__defaults__ = (int('2000'),)",
    "library.helper.__kwdefaults__['power'] = 2",
    "library.helper.__closure__[0].cell_contents = 11",
    "library.Scaler.apply.__code__ = (lambda self, x: x - 1).__code__",
    "library.Scaler.factor = 9",
    "library.Scaler.apply = lambda self, x: -x",
    "library.abs = lambda n: 40",
]


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(change, is_busy):
    library = types.ModuleType("library")
    library.library = library
    exec(SOURCE, vars(library))
    library.helper = library.make(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "library", library)
        scaler, x = library.Scaler(), paddle.to_tensor([2.0, 3.0])
        compiled = sotjit.symbolic_translate(lambda x: scaler.apply(x), backend="eager")
        sotjit.reset()
        for turn in range(20):
            before = compiled(x).tolist()
            if is_busy:  # As the globals of a script's main loop do.
                library.turn = library.Scaler.turn = turn
        assert sotjit.stats().translations == 1
        exec(change)
        assert compiled(x).tolist() == scaler.apply(x).tolist() != before


class Settings:
    def __init__(self, gain):
        self.gain, self.steps = gain, (1, 2)

    def set_gain(self, gain):
        self.gain = gain


class Doubling(Settings):
    gain = property(lambda self: 50)


class Block(paddle.nn.Layer):
    def __init__(self, gain):
        super().__init__()
        self.settings, self.linear = Settings(gain), paddle.nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x) * self.settings.gain + self.settings.steps[1] + self.training


MODEL_CHANGES = [
    "model[1].settings.gain = 9",
    "for gain in [3] * 100 + [9]: model[1].settings.set_gain(gain)",  # By specialised bytecode.
    "model[1].settings.steps = (1, 7)",
    "model[1].settings = Settings(9)",
    "model[1].settings.__dict__ = {'gain': 9, 'steps': (1, 2)}",
    "model[1].settings.__class__ = Doubling",
    "model[1] = Block(9)",
    "model[1].forward = lambda x: x",
    "model[0].linear.bias = model[0].create_parameter([2])",
    "model[0].linear.register_forward_post_hook(lambda layer, x, y: y + 1)",
    "model._sub_layers.move_to_end('0')",
    "model.eval()",
]


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_a_change_deep_in_a_model_shows_in_the_next_call(change):
    model, x = paddle.nn.Sequential(Block(2), Block(3)), paddle.to_tensor([2.0, 3.0])
    compiled = sotjit.symbolic_translate(model, backend="eager")
    before = [compiled(x).tolist() for _ in range(5)][-1]
    exec(change, globals() | {"model": model})
    assert compiled(x).tolist() == model(x).tolist() != before


TENSOR_CHANGES = [
    "w.reshape_([3, 2])",
    "w.unsqueeze_(-1)",
    "w.get_tensor().set(w.numpy().astype('float64'), paddle.CPUPlace())",
    "w.stop_gradient = True",
    "w.detach_()",
    "paddle.ones([4, 1])._share_underline_tensor_to(w)",
    "w.to_sparse_coo(2)._share_underline_tensor_to(w)",
    "w.get_tensor()._clear()",
]


@pytest.mark.parametrize("change", TENSOR_CHANGES)
def test_a_change_to_a_parameter_fails_its_guards(change):
    assert len(fields.deciding_words()) == 5
    layer = paddle.nn.Linear(2, 3)
    compiled = sotjit.symbolic_translate(lambda: layer.weight * 2, backend="eager")
    sotjit.reset()
    for _ in range(5):
        compiled()
    with paddle.no_grad():
        exec(change, {"w": layer.weight, "paddle": paddle})
    hits = sotjit.stats().cache_hits
    with contextlib.suppress(RuntimeError, ValueError, OSError):  # As eager's, with no memory.
        compiled()
    assert sotjit.stats().cache_hits == hits == 4


def test_the_length_of_a_large_dict_stays_right():
    settings, x = Settings(dict.fromkeys(range(1000))), paddle.ones([1])
    compiled = sotjit.symbolic_translate(lambda x: x * len(settings.gain), backend="eager")
    for size in (1000, 1001, 1002):
        settings.gain[size - 1] = None
        for turn in range(8):
            fresh = [turn + 5000 * k for k in range(50)]  # They would take a freed int's memory.
            assert compiled(x).item() == size and fresh[1] == turn + 5000


def test_objects_may_take_turns():
    apply = sotjit.symbolic_translate(lambda settings, x: x * settings.gain, dynamic=False)
    both, x = [Settings(2), Settings(3)], paddle.ones([1])
    turns = [0] * 4 + [1, 0] * 40
    assert [apply(both[k], x).item() for k in turns] == [2 + k for k in turns]


def test_a_fast_path_that_is_out_of_date_causes_no_miss_where_references_are_counted():
    def scaled(settings, x):
        steps = iter([1, 2])
        sotjit.psdb.breakgraph()
        return x * next(steps) * settings.gain

    sotjit.reset()
    compiled = sotjit.symbolic_translate(scaled, backend="eager")
    first, second, x = Settings(2), Settings(2), paddle.ones([1])
    assert [compiled(each, x).item() for each in [first] * 5 + [second]] == [2] * 6
    assert sotjit.stats().translations == 2
