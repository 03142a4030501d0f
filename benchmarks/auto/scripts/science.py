"""Solves steady 2-d Navier-Stokes in a lid-driven cavity with PaddleScience's `Solver.train`."""

import sys
import tempfile

import numpy as np
import ppsci

STEPS = max(int(1200 * float(sys.argv[1])), 1)  # The argument is a share of the full run.
EPOCHS = min(STEPS, 10)
ppsci.utils.misc.set_random_seed(0)
ppsci.utils.logger.init_logger()

model = ppsci.arch.MLP(("x", "y"), ("u", "v", "p"), 4, 50, "tanh")
equation = ppsci.equation.NavierStokes(0.01, 1.0, 2, False)
cavity = ppsci.geometry.Rectangle((-0.05, -0.05), (0.05, 0.05))
loader = {"dataset": "IterableNamedArrayDataset", "iters_per_epoch": 1}  # One fixed set of points.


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
schedule = ppsci.optimizer.lr_scheduler.Cosine(EPOCHS, STEPS // EPOCHS, 1e-3)()
with tempfile.TemporaryDirectory() as folder:
    solver = ppsci.solver.Solver(
        model,
        {each.name: each for each in constraints},
        folder,
        ppsci.optimizer.Adam(schedule)(model),
        epochs=EPOCHS,
        iters_per_epoch=STEPS // EPOCHS,
        log_freq=20,
        device="cpu",
        equation={"NavierStokes": equation},
    )
    solver.train()
    heights = np.linspace(-0.05, 0.05, 9, dtype="float32")[:, None]
    flow = solver.predict({"x": np.zeros_like(heights), "y": heights}, return_numpy=True)
print(flow["u"].ravel().tolist())  # The speed along the cavity's center line.
