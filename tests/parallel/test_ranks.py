"""Training on real ranks matches one process. SOTJIT_TEST_8_RANKS=1 adds the run on 8."""

import os
from pathlib import Path

import pytest

from benchmarks.harness import ranks as harness

ON_TWO = """data_parallel_plan sharded_weights each_rank_holds_its_slice
    other_ops_and_gradients_of_arguments two_stage_pipeline pipeline_follows_the_index
    pipeline_with_skips_and_a_tied_weight a_stage_needs_its_rank paddles_data_parallel
    whole_steps_under_data_parallel two_data_parallel_models_in_one_step
    collectives_keep_their_order a_dead_rank_is_an_error""".split()


def launch(folder, ranks, scenarios):
    script = Path(__file__).with_name("rank_scenarios.py")
    harness.launch(script, folder, ranks, str(folder), *scenarios)
    return folder


def assert_passed(folder, ranks, scenario):
    paths = [folder / f"{scenario}.{rank}" for rank in range(ranks)]
    outcomes = [path.read_text() if path.exists() else "no outcome" for path in paths]
    log = (folder / "output").read_text()[-2000:]
    assert outcomes == ["ok"] * ranks, "\n".join([*outcomes, log])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ranks"), 2, ON_TWO)


@pytest.mark.parametrize("scenario", ON_TWO)
def test_on_two_ranks(two_ranks, scenario):
    assert_passed(two_ranks, 2, scenario)


@pytest.mark.skipif(not os.environ.get("SOTJIT_TEST_8_RANKS"), reason="set SOTJIT_TEST_8_RANKS=1")
def test_a_two_by_four_plan_on_eight_ranks(tmp_path):
    scenarios = ["two_by_four_plan", "a_dead_rank_is_an_error"]
    launch(tmp_path, 8, scenarios)
    for scenario in scenarios:
        assert_passed(tmp_path, 8, scenario)
