"""Runs a script on several ranks of this machine, with Paddle's own launcher."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path


def _isolation() -> list[str]:
    """Paddle's rendezvous listens on all interfaces, so give it only loopback where possible."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = (
        shutil.which("unshare")
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    )
    return prefix if works else []


def launch(script: Path, folder: Path, ranks: int, *arguments: str, deadline: float = 300) -> None:
    """Run in `folder`, which also gets the logs. What the ranks print is in its file `output`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*_isolation(), sys.executable, "-m", "paddle.distributed.launch"]
    command += ["--nproc_per_node", str(ranks), "--log_dir", str(folder / "log")]
    command += ["--host", "127.0.0.1", "--master", f"127.0.0.1:{port}", str(script), *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    with open(folder / "output", "w") as output:
        launcher = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            launcher.wait(deadline)
        except subprocess.TimeoutExpired:
            launcher.send_signal(signal.SIGTERM)  # It then ends its ranks.
            launcher.wait()
