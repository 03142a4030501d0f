"""`sotjit run` leaves the script as it is, and reaches its children."""

from pathlib import Path

from paddle import nn
from paddle.static import InputSpec
from process.processes import SOTJIT_RUN, run, save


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
    assert run(source, *SOTJIT_RUN) == run(source)


def test_auto_survives_its_switch_in_a_gan():
    """It has spectral norm and a gradient penalty."""
    source = """
        import paddle
        from paddle import nn
        paddle.seed(0)
        wide = [x for _ in range(3) for x in (nn.Linear(512, 512), nn.Tanh())]
        net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 512)), *wide, nn.Linear(512, 1))
        optimizer = paddle.optimizer.SGD(1e-4, parameters=net.parameters())
        for step in range(1, 97):
            x = paddle.randn([1024, 8])
            x.stop_gradient = False
            score = net(x).mean()
            if step % 16 == 0:
                score += paddle.grad(score, x, create_graph=True)[0].square().sum()
                print("step", step, flush=True)
            score.backward()
            optimizer.step()
            optimizer.clear_grad()
    """
    assert run(source) == run(source, *SOTJIT_RUN, "--auto")


def test_spawned_workers_run_on_sotjit():
    save(nn.Linear(3, 2), InputSpec([None, 3]))
    source = """
        import multiprocessing, sys, paddle
        def work(_):
            config = paddle.inference.Config("model/inference.json", "model/inference.pdiparams")
            paddle.inference.create_predictor(config).run([paddle.ones([2, 3])])
            return "sotjit" in sys.modules and sys.modules["sotjit"].stats().graphs
        if __name__ == "__main__":
            print(*multiprocessing.get_context("spawn").Pool(1).map(work, [0]))
    """
    assert run(source, *SOTJIT_RUN) == "1"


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
    assert run(source, "-u", "-O", *SOTJIT_RUN, "--auto") == run(source, "-u", "-O")


def test_a_script_may_import_sotjit_first():
    source = """
        import sotjit, paddle
        paddle.jit.to_static(lambda x: x + 1)(paddle.ones([2]))
        print(sotjit.stats().graphs)
    """
    assert run(source, *SOTJIT_RUN) == "1"


def test_the_console_script_imports_no_paddle():
    Path("paddle.py").write_text("raise SystemExit('imported')")
    Path("sotjit").write_text("from sotjit.cli import main; main()")
    assert run("print('ran')", "sotjit", "run") == "ran"


def test_a_child_whose_paddle_cannot_be_served_runs_without_sotjit():
    Path("paddle.py").write_text(PRETENDED_PADDLE + "; __version__ = '2.6.0'")
    source = """
        import subprocess, sys
        child = subprocess.run([sys.executable, "-c", "import paddle"], capture_output=True)
        print(child.returncode, child.stderr)
    """
    printed = run(source, *SOTJIT_RUN)
    assert printed.startswith("0 ") and "cannot run on Paddle 2.6.0" in printed
