"""An executable is plain data: another process can run it, at any sizes and wherever it lands."""

import dataclasses
import pickletools
import subprocess
import sys
import tracemalloc

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.native_comparison import assert_close, floats, native
from support.systems import needs_linux

import sotjit
from sotjit.backends.native import callable_graph
from sotjit.backends.native.codegen.assemble import BufferInterface, build_routine
from sotjit.backends.native.executable import planning
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.target import Target
from sotjit.backends.native.tuning import Tuning
from sotjit.graph import sizes


def network(x, w):
    y = F.max_pool2d(F.gelu(F.conv2d(x, w, padding=1)), 2).flatten(2)
    return F.softmax(y.mT @ y * 0.01) @ y.mT


def inputs(width):
    return floats(1, 32, 12, width), floats(32, 32, 3, 3) / 17


@pytest.fixture
def executable(monkeypatch):
    """Of `network`, with the image's width as its one symbol."""
    sotjit.reset()
    made, compiled = [], native(network)
    monkeypatch.setattr(callable_graph, "load", lambda each: made.append(each) or load(each))
    for width in (20, 26):
        compiled(*map(paddle.to_tensor, inputs(width)))
    assert (len(made), sotjit.stats().eager_ops, len(made[-1].signature.symbols)) == (2, 0, 1)
    return made[-1]


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


RUN_SAVED = """
import pathlib, sys
import numpy as np, paddle
from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.llvm import objects
from sotjit.backends.native.runtime.loader import load

folder = pathlib.Path(sys.argv[1])
run = load(Executable.from_bytes((folder / "program").read_bytes()))
x, w = map(paddle.to_tensor, np.load(folder / "inputs.npz").values())
np.save(folder / "result", run(x, w, x.shape[3])[0].numpy())
print(objects.compile_count())
"""


def test_a_second_process_runs_a_saved_executable_at_a_new_size(executable, tmp_path, monkeypatch):
    (tmp_path / "program").write_bytes(executable.to_bytes())
    np.savez(tmp_path / "inputs", *inputs(75))
    monkeypatch.setenv("SOTJIT_CACHE_DIR", str(tmp_path / "empty"))
    assert python(RUN_SAVED, tmp_path).split() == ["0"]
    expected = network(*map(paddle.to_tensor, inputs(75))).numpy()
    assert_close([np.load(tmp_path / "result.npy")], [expected], 1e-4)


def test_it_is_made_of_numbers_text_and_bytes(executable):
    assert Executable.from_bytes(data := executable.to_bytes()) == executable
    texts = {arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)}
    assert {text for text in texts if text.startswith(("sotjit", "paddle", "numpy"))} == {
        Executable.__module__,
        Target.__module__,
        Tuning.__module__,
    }


def test_running_it_leaves_it_as_it_was_and_keeps_nothing_for_a_size(executable):
    before, run = dataclasses.astuple(executable), load(executable)
    tensors = {width: [*map(paddle.to_tensor, inputs(width))] for width in range(150, 3, -1)}
    tracemalloc.start()
    try:
        kept = []
        for width, (x, w) in tensors.items():
            run(x, w, width)
            kept.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert kept[-1] < kept[0] + 20_000
    assert dataclasses.astuple(executable) == before


def shape_of(shape, symbols, *values):
    """What the runner makes of symbolic sizes."""
    interface = BufferInterface([], [(Buffer("output", 0, "uint8"), shape)], symbols)
    executable = build_routine([], interface, [], (), Target.host()).executable
    return list(load(executable)(*values)[0].shape)


@pytest.mark.parametrize("a", [-7, -1, 0, 5, 2**40, 2**62, -(2**63), 2**70])
@pytest.mark.parametrize("b", [-3, -1, 1, 4])
def test_sizes_are_computed_as_python_would(a, b):
    def formulas(a, b):
        lesser = planning.select(planning.less(a, b), 1, 2)
        clipped = planning.largest(planning.smallest(a, 9), 0)
        return [a // b % 11, a % b + 3, (a * a * b - 1) % 7, lesser, clipped]

    symbols = sizes.symbol("a", 3), sizes.symbol("b", 2)
    assert shape_of(formulas(*symbols), symbols, a, b) == formulas(a, b)


# Each new mapping takes the highest gap that it fits in. With gaps of a page left only far apart,
# a linker that maps a module's code and its constants apart puts them out of each other's reach.
LINK_FAR_APART = """
import ctypes, mmap
from sotjit.backends.native.llvm import linker, objects
from sotjit.backends.native.target import Target

IR = '''
@numbers = constant [2 x double] [double 0.0, double %d.0]
declare double @cbrt(double)
define double @root(i64 %%k) {
  %%at = getelementptr double, ptr @numbers, i64 %%k
  %%number = load double, ptr %%at
  %%root = call double @cbrt(double %%number)
  ret double %%root
}
'''
modules = [objects.compile_ir(IR % n**3, "root", Target.host()) for n in range(9)]
libraries = [linker.link(modules[0])]

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_long
word, PAGE, GAP = ctypes.c_long, mmap.PAGESIZE, 3 << 30

def reserve(size):
    return libc.mmap(None, word(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, word(0))

start = reserve(64 * GAP)
while reserve(PAGE) > start:
    pass
for k in range(1, 64):
    libc.munmap(word(start + k * GAP), word(PAGE * (1 if k % 3 else 4)))

libraries += map(linker.link, modules[1:])
addresses = [library.address for library in libraries[1:]]
roots = [ctypes.CFUNCTYPE(ctypes.c_double, word)(address)(1) for address in addresses]
print(*map(round, roots), max(addresses) - min(addresses) > 2**31)
"""


def test_kernels_link_with_over_2_gb_between_their_sections():
    needs_linux("JITLink")
    assert python(LINK_FAR_APART).split() == [*"12345678", "True"]
