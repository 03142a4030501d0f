"""`sotjit run` starts scripts, modules and commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sotjit
from sotjit.cli import arguments

SHOW = "import sys; print(__name__, sys.argv, sys.path[0], '_sotjit_autostart' in sys.modules)"
OURS = "--auto", "-h", "--f", "-m", "--", "--html"  # After the program's name, these are its own.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(sotjit.__file__).parents[1]))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.defpath}")


def write(name, text, mode=0o755):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    Path(name).chmod(mode)


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def run(*words):
    return python("-m", "sotjit", "run", *words)


@pytest.mark.parametrize(
    ("options", "program"),
    [
        ([], ["-m", "package"]),
        (["--auto", "--freeze", "--weights", "int8"], ["-mpackage"]),
        (["--freeze", "--wei", "int8"], ["-m", "package.__main__"]),
        (["--freeze", "--weights=int8"], ["package"]),
        ([], ["--", "-model.py"]),
        ([], ["-m", "absent"]),
    ],
)
def test_a_module_or_a_script_runs_as_under_python(options, program):
    write("package/__main__.py", SHOW + "; sys.exit(3)")
    write("-model.py", SHOW)
    status, output, errors = python(*program, *OURS)
    assert run(*options, *program, *OURS) == (status, output.replace("False", "True"), errors)


def test_no_options_value_is_taken_for_the_program(capsys):
    with pytest.raises(SystemExit):
        arguments.parse(["run", "--help"])
    flags = re.findall(r"^  (--[\w-]+) [A-Z{]", capsys.readouterr().out, re.MULTILINE)
    assert set(flags) == set(arguments._RUN_FLAGS_WITH_VALUES)


def test_a_console_script_on_the_path(tmp_path):
    write("bin/tool", f"#!{sys.executable}\n{SHOW}")
    Path("tool").mkdir()  # As in the tool's own checkout.
    argv = [f"{tmp_path}/bin/tool", *OURS]
    assert run("tool", *OURS) == (0, f"__main__ {argv} {tmp_path}/bin True\n", "")


def test_a_command_beside_this_python_needs_no_activation():
    name = os.path.basename(sys.executable)
    write(f"bin/{name}", "#!/bin/sh\necho another")
    assert run(name, "-c", "import sys; print(sys.prefix)")[1] == sys.prefix + "\n"


def test_a_file_comes_before_a_command():
    write("bin/tool", "#!/bin/sh\necho command")
    write("tool", "print('file')", 0o644)
    assert run("tool")[1] == "file\n"


@pytest.mark.parametrize(
    ("name", "first_line", "expected"),
    [
        ("venv/bin/tool", "#!{}/venv/bin/python", "its own"),
        ("tool", "#!{}/venv/bin/python", "ours"),
        ("venv/bin/tool.py", "#!{}/venv/bin/python", "ours"),
        ("tool", "#!/usr/bin/env python3", "ours"),
        ("tool", "", "ours"),
    ],
)
def test_only_a_console_script_chooses_its_python(name, first_line, expected, tmp_path):
    write("venv/bin/python", "#!/bin/sh\necho its own")
    write(name, first_line.format(tmp_path) + "\nprint('ours')")
    assert run(name) == (0, expected + "\n", "")


def test_a_shell_script_has_the_usual_signals_and_passes_the_hook_on():
    write("job.sh", f'#!/bin/sh\nyes | head -n 1\n{sys.executable} -c "{SHOW}"')
    assert run("job.sh") == (0, "y\n__main__ ['-c']  True\n", "")


def test_a_binary_by_its_path():
    assert run(sys.executable, "-c", SHOW)[1] == "__main__ ['-c']  True\n"


def test_a_command_whose_interpreter_has_gone():
    write("bin/tool", "#!/absent/python")
    status, _, errors = run("tool")
    assert status == 2 and errors.endswith("bin/tool': its interpreter is missing\n")
