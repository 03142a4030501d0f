"""A few seeds of the programs that `training.search` tries for as long as you like."""

import pytest
from training import mixed_programs


@pytest.mark.parametrize("seed", range(24))
def test_a_program_that_mixes_compiled_parts_with_autograd(seed):
    stats, _ = mixed_programs.trial(seed)
    assert stats.graphs and stats.native_ops
