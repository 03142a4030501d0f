"""Compiled code, and all that led to it, is freed with its last user."""

import gc
import weakref

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.processes import run, save

import sotjit
from sotjit import symbolic_translate
from sotjit.backends import eager
from sotjit.backends.native.llvm import linker
from sotjit.cpython import decode

FUNCTIONS = {
    "plain": "def f(x): return x.sin() * 0.375 + x",
    "with breaks": """
def helper(x): return [t.cos() * 0.375 for t in (x, x)]
def f(x):
    for y in sorted(helper(x), key=lambda t: float(t.sum())):
        if y.sum() > 0: x = x.tanh() * y
    return x""",
    "decorated where it is defined": """
@jit
def helper(x): return x.exp() * 0.375
@jit
def f(x): return helper(x).erf() - x""",
    "a Layer of its own class": """
class Net(nn.Linear):
    def forward(self, x):
        y = super().forward(x).sin() * 0.375
        print(end="")
        return y.cos()
f = Net(29, 31)""",
}


@pytest.fixture(autouse=True)
def quick_collections():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def libraries():
    for _ in range(4):  # Each collection lets go of more: the code, its sites, and their code.
        gc.collect()
    return set(linker._libraries)


@pytest.mark.parametrize("source", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_dropped_function_frees_its_code(source):
    before, names = libraries(), {"jit": symbolic_translate, "nn": nn}
    exec(compile(source, "<dropped>", "exec"), names)
    for _ in range(3):
        symbolic_translate(names["f"])(paddle.ones([29]))
    assert libraries() - before and sotjit.stats().cache_hits
    del names
    assert not libraries() - before
    assert all(each.code.co_filename != "<dropped>" for each in decode._listings.values())


def test_reset_frees_the_code_after_a_break():
    before, names = libraries(), {}
    exec(FUNCTIONS["with breaks"], names)
    symbolic_translate(names["f"])(paddle.ones([29]))
    assert libraries() - before
    sotjit.reset()
    assert not libraries() - before


def test_a_dropped_custom_backend_is_freed_while_the_function_lives():
    names, backends = {}, []
    exec(FUNCTIONS["with breaks"], names)
    for _ in range(10):  # The latest eight stay.
        backend = lambda graph: eager.compile_graph(graph).run
        compiled, x = symbolic_translate(names["f"], backend=backend), paddle.ones([29])
        assert compiled(x).tolist() == names["f"](x).tolist()
        backends.append(weakref.ref(backend))
    libraries()
    assert [each() is None for each in backends] == [True] * 2 + [False] * 8
    assert sotjit.stats().breaks and not sotjit.stats().fallbacks


def test_a_dropped_model_frees_its_code():
    save(nn.Sequential(nn.Linear(3, 37), nn.Mish()), InputSpec([None, 3]))
    before, model = libraries(), sotjit.load("model")
    model(paddle.ones([2, 3]))
    assert libraries() - before
    del model
    assert not libraries() - before


def test_a_function_does_not_run_the_fragment_of_code_that_has_died():
    compiled, x = symbolic_translate(lambda f, x: f(x), backend="eager"), paddle.zeros([])
    function = lambda x: x
    for k in range(12):  # The new code may get the old one's address.
        function.__code__ = (lambda x: x).__code__
        function.__code__ = eval(f"lambda x: x + {k}").__code__
        assert [compiled(function, x).item() for _ in range(4)] == [k] * 4


class Ranker(nn.Sequential):
    def forward(self, x):
        order, ranks = super().forward(x).mean([2, 3]).argsort(1), paddle.full([1, 16], -1, "int64")
        ranks[order > 7] = 3
        return ranks


def test_the_first_call_does_not_keep_every_activation():
    """Tracing must not run all that comes before a masked write to learn its size."""
    save(
        Ranker(*(x for _ in range(30) for x in (nn.Conv2D(16, 16, 1), nn.ReLU()))),
        InputSpec([1, 16, 512, 512]),
    )
    source = """
        import resource, numpy as np, sotjit
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        before = peak()
        sotjit.load("model")(np.ones([1, 16, 512, 512], "float32"))
        print(peak() - before)
    """
    assert int(run(source)) < 300
