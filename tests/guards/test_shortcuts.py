"""A checklist that has passed skips what it knows, and still sees every change."""

import sys
import types

import paddle
import pytest

import sotjit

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
