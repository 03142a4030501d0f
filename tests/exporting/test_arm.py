"""Exports for ARM, made on x86. They run under the QEMU that `make test-arm` sets up."""

import os
import subprocess
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from saved.exporting import assert_close, normal
from support.exports import package_in

import sotjit

ARM_PYTHON = Path(__file__).parents[2] / ".venv-arm/venv/bin/python"
needs_qemu = pytest.mark.skipif(not ARM_PYTHON.exists(), reason="make test-arm sets up QEMU")
SCRIPT = """if True:
    import net, numpy
    model = net.Model(threads=2)
    numpy.savez("outputs.npz", *model(numpy.load("input.npy")))
    print(model.target)
"""


def run_on(cpu, parent, x):
    """The target that the package `net` picks on a CPU, and its outputs."""
    np.save(parent / "input.npy", x)
    command, env = [ARM_PYTHON, "-c", SCRIPT], os.environ | {"QEMU_CPU": cpu}
    target = subprocess.check_output(command, cwd=parent, env=env, text=True)
    return target.strip(), [*np.load(parent / "outputs.npz").values()]


def test_x86_says_that_it_cannot_run_one(tmp_path):
    sotjit.export(lambda x: x + 1, tmp_path / "net", [paddle.static.InputSpec([4])], ["neon"])
    with pytest.raises(OSError, match="was exported for aarch64, but this CPU is x86_64"):
        package_in(tmp_path / "net").Model()


@needs_qemu
def test_it_equals_the_jit_at_other_sizes(saved, tmp_path):
    sotjit.export(saved, tmp_path / "net", targets=["neon"], examples=[[(1, 3, 64, 64)]])
    for x in normal(1, 3, 64, 64), normal(3, 3, 10, 38):
        assert_close(run_on("cortex-a72", tmp_path, x)[1], sotjit.load(saved)(x))


@needs_qemu
@pytest.mark.parametrize(
    "options, tolerance",
    [
        ({"precision": "int8"}, 0.04),
        ({"weights": "int8"}, 0.04),
        ({"weights": "int4"}, 0.3),
        ({"weights": "fp16"}, 2e-3),
    ],
)
def test_each_cpu_picks_its_target(options, tolerance, tmp_path, inference):
    layers = nn.Conv2D(32, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 36, 128)
    net, x = nn.Sequential(*layers), normal(3, 32, 8, 8)
    spec = paddle.static.InputSpec([None, 32, 8, 8])
    sotjit.export(net, tmp_path / "net", [spec], ["neon", "neon-dotprod"], **options)
    for cpu, expected in ("cortex-a72", "neon"), ("neoverse-n1", "neon-dotprod"):
        target, outputs = run_on(cpu, tmp_path, x)
        assert target == expected
        assert_close(outputs, [net(paddle.to_tensor(x)).numpy()], tolerance)
