"""A second process finds its compiled code on disk, and still sees every edit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sotjit

MODEL = """
import paddle

SCALE = 2.0


def squash(x, power=2):
    return paddle.tanh(x) ** power


class Net(paddle.nn.Layer):
    shift = 0.5

    def __init__(self):
        super().__init__()
        self.layers = paddle.nn.LayerList(paddle.nn.Linear(8, 8) for _ in range(4))
        self.layers[0].weight.set_value(paddle.eye(8) * 1.0)

    def forward(self, x):
        for layer in self.layers:
            x = squash(layer(x) * SCALE + self.shift)
        return x
"""
SCRIPT = """
import json, sys
import paddle, sotjit
from model import Net
from sotjit.backends.native import compiler
from sotjit.backends.native.llvm import objects

segments, compile_segment = [], compiler._Compiler._compile
compiler._Compiler._compile = lambda *args: segments.append(1) or compile_segment(*args)
paddle.seed(0)
net, totals = Net(), []
trained, frozen = sotjit.symbolic_translate(net), sotjit.symbolic_translate(net, freeze=True)
for rows in map(int, sys.argv[1:]):
    x = paddle.randn([rows, 8])
    with paddle.no_grad():
        assert paddle.allclose(frozen(x), net(x), 1e-3, 1e-5)
    totals.append(float((y := trained(x)).sum()))
    weight = net.layers[0].weight
    assert paddle.allclose(*paddle.grad(y, weight), *paddle.grad(net(x), weight), 1e-3, 1e-4)
counts = sotjit.stats()
assert not (counts.breaks or counts.fallbacks or counts.eager_ops), counts
work = dict(translations=counts.translations, kernels=objects.compile_count())
print(json.dumps(dict(totals=totals, segments=len(segments), **work)))
"""
EDITS = {
    "function": ("paddle.tanh(x)", "paddle.sin(x)"),
    "default": ("power=2", "power=3"),
    "global": ("SCALE = 2.0", "SCALE = 2.5"),
    "class attribute": ("shift = 0.5", "shift = 0.7"),
    "weight": ("eye(8) * 1.0", "eye(8) * 1.5"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path


def start(folder, *sizes):
    command = [sys.executable, "-B", folder / "script.py", *map(str, sizes)]
    variables = os.environ | {"SOTJIT_CACHE_DIR": str(folder / "cache")}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def outcome(process):
    """The script itself compares with eager."""
    printed, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors.decode()
    return json.loads(printed)


def test_each_edit_is_seen_by_the_next_process(folder):
    source, before = MODEL, outcome(start(folder, 4))
    for name, (old, new) in EDITS.items():
        (folder / "model.py").write_text(source := source.replace(old, new))
        after = outcome(start(folder, 4))
        assert after["totals"] != pytest.approx(before["totals"], rel=1e-4), name
        assert (after["segments"] == 0) == (name == "weight"), name
        before = after


def test_four_processes_fill_one_cache_and_later_ones_use_it(folder):
    rivals = [start(folder, 4, 6, 9) for _ in range(4)]
    first, *others = map(outcome, rivals)
    assert all(other["totals"] == first["totals"] for other in others)
    assert max(each["segments"] for each in (first, *others)) > 0

    later = outcome(start(folder, 4, 6, 9))
    assert later == first | {"segments": 0, "kernels": 0}

    for entry in (folder / "cache" / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3] + b"???")
    again = outcome(start(folder, 4, 6, 9))
    assert again["totals"] == first["totals"] and again["segments"] == 4


UPGRADE = """
import sotjit
from sotjit.backends.native import cache

with open(sotjit.__file__, "a") as file:
    file.write(UPGRADE)
print(cache.key_of())
"""


def test_a_process_that_outlives_an_upgrade_keeps_its_entries_from_the_new_version(tmp_path):
    shutil.copytree(Path(sotjit.__file__).parent, tmp_path / "sotjit")
    old, new = (
        subprocess.check_output(
            [sys.executable, "-c", UPGRADE.replace("UPGRADE", repr(text))], cwd=tmp_path
        )
        for text in ("# Upgraded.", "")
    )
    assert old != new
