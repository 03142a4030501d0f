"""Runs programs with and without `install(auto=True)`."""

import numpy as np
import paddle
from paddle import nn

import sotjit


def make_job():
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Dropout(0.2), nn.Linear(8, 2))
    return model, paddle.optimizer.Momentum(0.1, parameters=model.parameters())


def under_auto(program, **options):
    """The program's result and report. It is compiled as soon as it repeats, unless `now=False`."""
    sotjit.install(auto=True, inference=False, **{"now": True, "backend": "eager"} | options)
    try:
        with sotjit.record() as report:
            return program(), report
    finally:
        sotjit.uninstall()


def follows_eager(program, **options):
    """Asserts that the program gives eager's numbers under `--auto`, and returns the report."""
    expected = program()
    found, report = under_auto(program, **options)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
    return report


def used(report):
    """The translations whose graphs have run more than a few times."""
    return [info for info in report.fragments if info.graph and info.calls > 3]


def ops(info):
    return {node.name for node in info.graph.nodes}
