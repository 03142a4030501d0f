"""Training on real ranks matches one process. SOTJIT_TEST_8_RANKS=1 adds the run on 8."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ON_TWO = """data_parallel_plan sharded_weights each_rank_holds_its_slice
    other_ops_and_gradients_of_arguments two_stage_pipeline pipeline_follows_the_index
    pipeline_with_skips_and_a_tied_weight a_stage_needs_its_rank paddles_data_parallel
    whole_steps_under_data_parallel two_data_parallel_models_in_one_step
    collectives_keep_their_order a_dead_rank_is_an_error""".split()
DEADLINE = 300


def isolation():
    """Paddle's rendezvous listens on all interfaces, so give it only loopback where possible."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = (
        shutil.which("unshare")
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    )
    return prefix if works else []


def launch(folder, ranks, scenarios):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*isolation(), sys.executable, "-m", "paddle.distributed.launch"]
    command += ["--nproc_per_node", str(ranks), "--log_dir", str(folder / "log")]
    command += ["--host", "127.0.0.1", "--master", f"127.0.0.1:{port}"]
    command += [str(Path(__file__).with_name("rank_scenarios.py")), str(folder), *scenarios]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    with open(folder / "output", "w") as output:
        launcher = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            launcher.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            launcher.send_signal(signal.SIGTERM)  # It then ends its ranks.
            launcher.wait()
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
