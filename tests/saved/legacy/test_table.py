"""Each row of the table, and networks of them, on a few seeds. `search.py` tries many more."""

import itertools

import pytest
from saved.legacy import trial
from saved.legacy.samples import SAMPLES

from sotjit.saved.legacy.table import ROWS


def test_each_row_has_a_sample():
    assert set(ROWS) == set(SAMPLES) | trial.IN_NETWORKS


@pytest.mark.parametrize("op", SAMPLES)
def test_an_op_gives_what_the_old_executor_does(op, tmp_path):
    """With the eager backend, as other tests compare the native kernels with eager."""
    compared = (seed for seed in range(9) if trial.trial(op, seed, tmp_path, "eager"))
    assert len(list(itertools.islice(compared, 3))) == 3


@pytest.mark.parametrize("seed", range(6))
def test_a_network_with_branches_and_loops(seed, tmp_path):
    assert trial.trial(trial.NETWORK, seed, tmp_path, "eager")
