"""`sotjit run` leaves the script as it is, and reaches its children."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.processes import SOTJIT_RUN, run, save

import sotjit
from benchmarks.harness import ranks


def test_run_honours_flags_that_the_script_sets():
    source = """
        import os
        os.environ["FLAGS_enable_pir_api"] = "0"
        os.environ["FLAGS_check_nan_inf"] = "1"
        import paddle
        try:
            outcome = paddle.log(paddle.to_tensor([-1.0])).item()
        except RuntimeError:
            outcome = "NaN caught"
        print(outcome, "pir", paddle.framework.use_pir_api())
    """
    assert run(source, *SOTJIT_RUN) == "NaN caught pir False"


@pytest.mark.parametrize("setup", ["pass", "gc.disable(); gc.freeze()"])
def test_run_leaves_the_collector_as_the_script_has_set_it(setup):
    source = f"""
        import gc
        {setup}
        frozen = gc.get_freeze_count()
        import paddle
        print(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > frozen // 2 > 1000)
    """
    is_set = setup != "pass"
    assert run(source, *SOTJIT_RUN) == f"{not is_set} {gc.get_threshold()} {is_set}"


def train_a_critic():
    """It has spectral norm and a gradient penalty. Gives each step's loss and count of graphs."""
    paddle.seed(0)
    np.random.seed(0)
    hidden = [x for _ in range(3) for x in (nn.Linear(16, 16), nn.Tanh())]
    net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 16)), *hidden, nn.Linear(16, 1))
    optimizer = paddle.optimizer.SGD(0.01, parameters=net.parameters())
    for step in range(1, 25):
        x = paddle.randn([32, 8])
        x.stop_gradient = False
        score = net(x).mean()
        if step % 4 == 0:
            score += paddle.grad(score, x, create_graph=True)[0].square().sum()
        score.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield score.item(), sotjit.stats().graphs


def test_auto_survives_its_switch_in_a_gan():
    expected, _ = zip(*train_a_critic())
    sotjit.reset()
    sotjit.install(auto=True, now=True)
    try:
        losses, graphs = zip(*train_a_critic())
    finally:
        sotjit.uninstall()
    assert graphs[0] == 0 < graphs[-5]
    np.testing.assert_allclose(losses, expected, 1e-4, 1e-6)


def test_a_script_that_imports_sotjit_first_and_its_spawned_workers_run_on_sotjit():
    save(nn.Linear(3, 2), InputSpec([None, 3]))
    source = """
        import multiprocessing, sys
        def work(_):
            import paddle
            config = paddle.inference.Config("model/inference.json", "model/inference.pdiparams")
            paddle.inference.create_predictor(config).run([paddle.ones([2, 3])])
            return "sotjit" in sys.modules and sys.modules["sotjit"].stats().graphs
        if __name__ == "__main__":
            import sotjit, paddle
            paddle.jit.to_static(lambda x: x + 1)(paddle.ones([2]))
            (worker_graphs,) = multiprocessing.get_context("spawn").Pool(1).map(work, [0])
            print(sotjit.stats().graphs, worker_graphs)
    """
    assert run(source, *SOTJIT_RUN) == "1 1"


TRAINING = """
import multiprocessing, os, subprocess, sys
import paddle

def step(net, optimizer, x):
    net(x).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()

def train(name, wrap=lambda net: net):
    linear = paddle.nn.Linear
    net = wrap(paddle.nn.Sequential(linear(8, 8), paddle.nn.Tanh(), linear(8, 8)))
    optimizer = paddle.optimizer.SGD(0.01, parameters=net.parameters())
    for _ in range(30):
        step(net, optimizer, paddle.randn([8, 8]))
    with open(name + ".ops", "w") as file:
        file.write(str(sys.modules["sotjit"].stats().native_ops))
"""


def those_that_compiled(*program, prefix=(), **variables):
    """Run a program that calls `train`, and give the names of the calls that had native ops."""
    Path("training.py").write_text(TRAINING)
    folders = os.getcwd(), str(Path(sotjit.__file__).parents[1])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(folders)} | variables
    command = [*prefix, sys.executable, *SOTJIT_RUN, "--auto", "--now", *program]
    with open("output", "w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        assert process.wait(200) == 0, Path("output").read_text()[-3000:]
    finally:
        process.terminate()  # Paddle's launcher then ends its ranks.
    return {path.stem for path in Path().glob("*.ops") if int(path.read_text())}


def test_a_console_script_and_its_children_compile():
    Path("bin").mkdir()
    Path("bin/trainer").write_text(f"""#!{sys.executable}
from training import *
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        (child := multiprocessing.get_context(method).Process(target=train, args=[method])).start()
        child.join()
    subprocess.run([sys.executable, "-c", "import training; training.train('subprocess')"])
    train("main")
""")
    Path("bin/trainer").chmod(0o755)
    path = os.path.abspath("bin") + os.pathsep + os.environ["PATH"]
    assert those_that_compiled("trainer", PATH=path) == {"main", "fork", "spawn", "subprocess"}


def test_the_ranks_of_paddles_launcher_compile():
    if not (isolation := ranks._isolation()):
        pytest.skip("needs a network namespace, as Paddle's rendezvous listens on all interfaces")
    Path("train.py").write_text("""
from training import *
paddle.distributed.init_parallel_env()
train(f"rank{paddle.distributed.get_rank()}", paddle.DataParallel)
""")
    program = "-m paddle.distributed.launch --nproc_per_node 2 --host 127.0.0.1".split()
    program += "--master", "127.0.0.1:6170", "train.py"
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    assert those_that_compiled(*program, prefix=isolation, **variables) == {"rank0", "rank1"}


PRETENDED_PADDLE = "Tensor = None"
PRETENDED_ACTIVATION = "def activate(settings, reports): print('on', reports, end='; ', flush=True)"


def test_every_child_is_switched_on_when_it_imports_paddle():
    """Paddle and what is switched on are pretended, as importing them takes seconds."""
    Path("paddle.py").write_text(PRETENDED_PADDLE)
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text(
        "import sys, types\n"
        "sys.modules['sotjit.cli.activation'] = module = types.ModuleType('activation')\n"
        f"exec({PRETENDED_ACTIVATION!r}, vars(module))"
    )
    source = """
        import importlib.util, multiprocessing, os, subprocess, sys
        def work():
            import paddle
        if __name__ == "__main__":
            assert importlib.util.find_spec("paddle")
            subprocess.run([sys.executable, "-c", "import paddle"])
            os.system(f"{sys.executable} -c 'import paddle'")
            for method in ("fork", "spawn", "forkserver"):
                (worker := multiprocessing.get_context(method).Process(target=work)).start()
                worker.join()
            subprocess.run([sys.executable, "-c", "pass"])
            import paddle
            print(type(paddle.__loader__).__name__)
    """
    printed = run(source, *SOTJIT_RUN, "--explain", PYTHONPATH="mine")
    assert printed == "on False; " * 5 + "on True; SourceFileLoader"


def test_a_process_without_paddle_loads_nothing_and_sees_no_change():
    source = """
        import sys
        names = set(sys.modules) - {"_sotjit_autostart"}
        print(sorted(names), sys.path, sys.flags, sys.warnoptions, sys.stdout.write_through)
    """
    flags = "-u", "-O", "-X", "int_max_str_digits=0"
    assert run(source, *flags, *SOTJIT_RUN, "--auto") == run(source, *flags)


def test_the_script_may_come_from_standard_input():
    command = [sys.executable, *SOTJIT_RUN, "-", "first"]
    checkout, source = Path(sotjit.__file__).parents[1], "import sys; print(sys.argv)"
    printed = subprocess.check_output(command, input=source, text=True, cwd=checkout)
    assert printed == "['-', 'first']\n"


def test_the_console_script_imports_no_paddle():
    Path("paddle.py").write_text("raise SystemExit('imported')")
    Path("sotjit").write_text("from sotjit.cli import main; main()")
    assert run("print('ran')", "sotjit", "run") == "ran"


def test_the_launcher_imports_nothing_that_is_slow(monkeypatch):
    for name in [x for x in os.environ if x.startswith("SOTJIT_") and x != "SOTJIT_CACHE_DIR"]:
        monkeypatch.delenv(name)
    Path("sotjit").write_text(
        "import os, sys\n"
        "before = set(sys.modules)\n"
        "os.execvpe = lambda *_: print(*set(sys.modules) - before) or sys.exit()\n"
        "from sotjit.cli import main; main()"
    )
    imported = set(run("", "sotjit", "run", "--auto").split())
    slow = {"dataclasses", "importlib.metadata", "logging", "multiprocessing", "sotjit.config"}
    assert "sotjit.cli" in imported and not imported & slow


def test_a_child_whose_paddle_cannot_be_served_runs_without_sotjit():
    Path("paddle.py").write_text(PRETENDED_PADDLE + "; __version__ = '2.6.0'")
    source = """
        import subprocess, sys
        child = subprocess.run([sys.executable, "-c", "import paddle"], capture_output=True)
        print(child.returncode, child.stderr)
    """
    printed = run(source, *SOTJIT_RUN)
    assert printed.startswith("0 ") and "cannot run on Paddle 2.6.0" in printed
