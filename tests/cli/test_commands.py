import subprocess
import sys

import paddle
import pytest

import sotjit
from sotjit import cli

SCRIPT = """\
import atexit, os, pickle, sys
import neighbour

class Point: pass

atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point())))))
print(__name__, __file__, sys.argv, sys.path[0], neighbour.NAME, sys.stdin.read())
def fail(): raise KeyError("mine")
fail()
"""
MODEL = """\
import os, sys, paddle

@paddle.jit.to_static
def branchy(x):
    return x + 1 if x.sum() > 0 else x

print(branchy(paddle.ones([])).item())
os.chdir("..")
sys.stdout.reconfigure(encoding="ascii")
with open(os.devnull, "w") as sys.stdout:
    pass
sys.exit(7)
"""
ROUNDED = """\
import paddle

layer, x = paddle.nn.Linear(128, 128), paddle.randn([4, 128])
with paddle.no_grad():
    want = layer(x)
    print(float((paddle.jit.to_static(layer)(x) - want).norm() / want.norm()))
"""


def python(*arguments, cwd):
    command = [sys.executable, "-W", "ignore", *arguments]
    done = subprocess.run(command, cwd=cwd, input="typed", capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def test_run_behaves_like_python(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/script.py").write_text(SCRIPT)
    (tmp_path / "project/neighbour.py").write_text("NAME = 'neighbour'")
    arguments = ["project/script.py", "--explain", "-h", "--", "a b"]
    status, output, errors = python(*arguments, cwd=tmp_path)
    assert status == 1 and "typed" in output
    ours = python("-m", "sotjit", "run", *arguments, cwd=tmp_path)
    assert ours[:2] == (status, output) and ours[2].endswith(errors)


def test_run_reports_at_exit_and_passes_the_status_on(tmp_path):
    (tmp_path / "模型.py").write_text(MODEL)
    arguments = "run", "--explain", "--html", "out.html", "模型.py"
    status, output, _ = python("-m", "sotjit", *arguments, cwd=tmp_path)
    assert status == 7 and output.startswith("2.0\n2 graphs, 1 break,")
    assert r"\u6a21\u578b.py" in output and "<svg" in (tmp_path / "out.html").read_text("utf-8")


def test_run_keeps_frozen_matrices_in_the_chosen_format(tmp_path):
    (tmp_path / "model.py").write_text(ROUNDED)
    arguments = "run", "--freeze", "--weights", "int8", "model.py"
    status, output, _ = python("-m", "sotjit", *arguments, cwd=tmp_path)
    assert status == 0 and 1e-4 < float(output) < 3e-2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "needs a script"),
        (["run", "--auto", "-m"], "-m and a module"),
        (["run", "absent-command"], "no such command is on PATH"),
        (["run", "--now", "-m", "site"], "needs --auto"),
        (["run", "--atuo", __file__], "unrecognized arguments: --atuo"),
        (["run", "--html"], "expected one argument"),
        (["run", "absent.py"], "can't open file 'absent.py'"),
        (["run", "--html", "absent/out.html", __file__], "there is no folder"),
        (["run", "--weights", "int8", __file__], "needs --freeze"),
        (["run", "--freeze", "--weights", "in8", __file__], "int8"),
        (["cache", "claer"], "clear"),
        (["bench", "model", "--shape", "1x3"], "not a list of sizes"),
        ([], "required"),
    ],
)
def test_a_wrong_command_ends_with_a_message(arguments, message, capsys):
    with pytest.raises(SystemExit) as caught:
        cli.main(arguments)
    assert caught.value.code == 2 and message in capsys.readouterr().err


def test_a_misspelt_variable_stops_the_run(monkeypatch, capsys):
    monkeypatch.setenv("SOTJIT_LOG", "brakes")
    with pytest.raises(SystemExit):
        cli.main(["run", "absent.py"])
    assert "SOTJIT_LOG cannot be 'brakes'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "text"), [(["--version"], "sotjit "), (["run", "-h"], "int4")]
)
def test_help_and_version(arguments, text, capsys):
    with pytest.raises(SystemExit) as caught:
        cli.main(arguments)
    assert caught.value.code == 0 and text in capsys.readouterr().out


def test_info_shows_versions_the_cpu_and_backends(capsys):
    sotjit.reset()
    assert cli.main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["paddle"].startswith(paddle.__version__) and "vectors" in rows["CPU"]
    assert rows["backends"] == "native, pir, eager"


def test_cache_shows_and_clears_only_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SOTJIT_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    sotjit.symbolic_translate(lambda x: paddle.sin(x) * 0.123456789 + x)(paddle.ones([37]))
    for arguments in (["cache"], ["cache", "clear"], ["cache"]):
        assert cli.main(arguments) == 0
    before, _, after = capsys.readouterr().out.splitlines()
    assert str(tmp_path) in before and ": 0 files" not in before and ": 0 files" in after
    assert (tmp_path / "notes.txt").exists()
