"""Solves steady 2-d Navier-Stokes in a lid-driven cavity with PaddleScience's own solver."""

import sys
import tempfile

import numpy as np
import ppsci

ppsci.utils.misc.set_random_seed(0)
ppsci.utils.logger.init_logger(log_level=40)
STEPS = 400

model = ppsci.arch.MLP(("x", "y"), ("u", "v", "p"), 4, 50, "tanh")
equation = ppsci.equation.NavierStokes(0.01, 1.0, 2, False)
cavity = ppsci.geometry.Rectangle((-0.05, -0.05), (0.05, 0.05))
loader = {"dataset": "IterableNamedArrayDataset", "iters_per_epoch": 1}


def wall(name, speed, criteria, points):
    velocity = {"u": lambda out: out["u"], "v": lambda out: out["v"]}
    settings, loss = {**loader, "batch_size": points}, ppsci.loss.MSELoss("sum")
    return ppsci.constraint.BoundaryConstraint(
        velocity, {"u": speed, "v": 0}, cavity, settings, loss, criteria=criteria, name=name
    )


constraints = [
    ppsci.constraint.InteriorConstraint(
        equation.equations,
        dict.fromkeys(equation.equations, 0),
        cavity,
        {**loader, "batch_size": 1024},
        ppsci.loss.MSELoss("sum"),
        weight_dict=dict.fromkeys(equation.equations, 1e-4),
        name="flow",
    ),
    wall("lid", 1, lambda x, y: np.isclose(y, 0.05), 64),
    wall("walls", 0, lambda x, y: y < 0.049, 192),
]
folder = tempfile.TemporaryDirectory()
solver = ppsci.solver.Solver(
    model,
    {each.name: each for each in constraints},
    folder.name,
    ppsci.optimizer.Adam(1e-3)(model),
    epochs=STEPS,
    iters_per_epoch=1,
    device="cpu",
    equation={"NavierStokes": equation},
)
solver.global_step, solver.max_steps = 0, STEPS  # As `solver.train()` sets them.


def batch(number):
    return (number + 1,)


def step(epoch):
    solver.train_epoch_func(solver, epoch, STEPS)
    return solver.train_output_info["loss"].val


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
