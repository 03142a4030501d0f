"""The examples' jobs track eager step by step, and soon stop translating."""

import runpy
from pathlib import Path

import pytest

import sotjit

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:When training")


def job(example, name):
    return runpy.run_path(str(EXAMPLES / example))[name]


@pytest.mark.parametrize(
    ("example", "name", "settled_after"),
    [("train.py", "train", 12), ("generate.py", "generate", 3)],
)
def test_a_loop_tracks_eager(example, name, settled_after):
    run = job(example, name)
    expected = list(run(lambda fn: fn))
    sotjit.reset()
    steps = [(value, sotjit.stats().translations) for value in run(sotjit.symbolic_translate)]
    assert [value for value, _ in steps] == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert steps[settled_after - 1][1] == steps[-1][1] == sotjit.stats().graphs


def test_model_fit_tracks_eager():
    fit = job("train.py", "fit")
    expected = fit(lambda fn: fn)
    sotjit.reset()
    assert fit(sotjit.symbolic_translate) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert 2 <= sotjit.stats().translations == sotjit.stats().graphs <= 4
