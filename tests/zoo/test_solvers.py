"""The manual's recipes for DeepXDE and PaddleScience. Run with `tox -e zoo`."""

import importlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sotjit

STEPS = 20


def deepxde_burgers(program, decorate, optimizer):
    model, dde = program.model, program.dde
    dde.optimizers.LBFGS_options.update(maxiter=6, iter_per_step=3, fun_per_step=9)
    model.compile(optimizer, lr=1e-3)
    model.train_step = decorate(model.train_step)
    resampler = dde.callbacks.PDEPointResampler(period=5)
    history, _ = model.train(iterations=STEPS, display_every=2, callbacks=[resampler])
    return [float(sum(losses)) for losses in history.loss_train]


def ppsci_cavity(program, decorate, optimizer):
    solver, losses, epoch = program.solver, [], program.solver.train_epoch_func
    solver.epochs = STEPS
    if optimizer == "L-BFGS":
        solver.optimizer = program.ppsci.optimizer.LBFGS(max_iter=2)(program.model)
        solver.epochs, epoch = 3, program.ppsci.solver.train.train_LBFGS_epoch_func
    epoch = decorate(epoch)

    def logged_epoch(*args):
        epoch(*args)
        losses.append(solver.train_output_info["loss"].val)

    solver.train_epoch_func = logged_epoch
    solver.train()
    return losses


def solve(name, optimizer, is_compiled):
    program = importlib.import_module(f"benchmarks.programs.scripts.{name}")
    decorate = sotjit.symbolic_translate if is_compiled else lambda step: step
    with sotjit.record() as report:
        losses = globals()[name](program, decorate, optimizer)
    whole = [
        graph for graph in report.graphs if [x.name for x in graph.nodes].count("gradients") > 2
    ]
    print(report)
    print(json.dumps([losses, len(whole), vars(sotjit.stats())]))


@pytest.mark.parametrize("optimizer", ["adam", "L-BFGS"])
@pytest.mark.parametrize("name", ["deepxde_burgers", "ppsci_cavity"])
def test_a_solver_follows_eager_with_its_step_in_one_graph(name, optimizer):
    if importlib.util.find_spec(name.partition("_")[0]) is None:
        pytest.skip("the zoo is not installed")
    results = []
    for flag in ("", "compiled"):
        command = [sys.executable, __file__, name, optimizer, flag]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        results.append(json.loads(done.stdout.splitlines()[-1]))
    (expected, _, _), (losses, whole_steps, stats) = results
    assert len(expected) > 2 and expected[-1] < expected[0]
    np.testing.assert_allclose(losses, expected, 2e-3)
    assert whole_steps > 0 and stats["native_ops"] > 0 and stats["fallbacks"] == 0, done.stdout


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))  # For the benchmark's programs.
    solve(*sys.argv[1:])
