"""The benchmark commands measure, check and report."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.auto import __main__ as auto
from benchmarks.auto import inlining
from benchmarks.harness import catalog, pages, worker
from benchmarks.programs import __main__ as programs
from benchmarks.sizes import timings as sizes
from benchmarks.sizes import worker as sizes_worker
from benchmarks.workloads import paddle_workloads, report


def python(*arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=pages.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_one_command_gives_tables_and_a_chart(tmp_path):
    data, chart = tmp_path / "data.json", tmp_path / "chart.svg"
    options = ["-e", "eager,torch_eager,sotjit", "-w", "tiny_chain", "--rounds=1"]
    options += ["--torch-python", tmp_path / "missing", "--json", data, "--chart", chart]
    done = python("-m", "benchmarks", *options)
    assert "has no torch" in done.stderr
    assert "| Workload | Paddle eager | sotjit |" in done.stdout
    measured = json.loads(data.read_text())
    for cells in (measured["results"]["tiny_chain"], measured["minimal"]):
        assert {engine: set(cell) for engine, cell in cells.items()} == dict.fromkeys(
            ("eager", "sotjit"), {"step", "first_call", "memory"}
        )
        assert cells["sotjit"]["memory"] > cells["eager"]["memory"] > 100  # Paddle alone is more.
    assert "tiny_chain" in ElementTree.parse(chart).getroot().itertext()


def test_the_peers_do_not_pay_for_importing_sotjit():
    script = "import sys, benchmarks.workloads.paddle_worker\n"
    script += "print({'sotjit', 'llvmlite'} & {*sys.modules})"
    assert python("-c", script).stdout.splitlines()[-1] == "set()"


def test_the_fixed_share_of_memory_stands_apart_and_is_not_subtracted():
    def row(**peaks):
        return {e: {"step": 1, "first_call": 1, "memory": peak} for e, peak in peaks.items()}

    minimal = row(eager=300, sotjit=370, torch_eager=200, torch_compile=390)
    minimal["paddle_sot"] = "failed"
    machine = {"cpu": "any", "peak": 1e9, "flops": {}}
    text = report.markdown({"decode": row(eager=400, sotjit=430)}, minimal, machine, threads=1)
    assert set(text.splitlines()) >= {
        "| decode | 400 | 430 |",
        "| Paddle eager | 300 |  |",
        "| Paddle SOT | failed |  |",
        "| torch.compile | 390 | 190 |",
        "| sotjit | 370 | 70 |",
    }


def test_decode_never_meets_a_length_twice():
    lengths = []

    def watch(next_token):
        def watched(token, caches):
            lengths.append(caches[0][0].shape[2])
            return next_token(token, caches)

        return watched

    worker.seconds_per_step(paddle_workloads.decode(watch), catalog.STEPS_PER_ROUND["decode"])
    assert lengths == list(range(16, 16 + 2 * 24))


@pytest.mark.parametrize("workload", sizes.WORKLOADS)
def test_each_new_size_is_timed_and_then_repeated_at_once(workload, monkeypatch):
    shapes = []

    def watch(plain):
        def watched(*args):
            shapes.append(tuple((args[1][0][0] if args[1:] else args[0]).shape))
            return plain(*args)

        return watched

    monkeypatch.setitem(sizes_worker.ENGINES, "watched", watch)
    timings = sizes_worker.measure("watched", getattr(sizes_worker, workload), count=2)
    timed = shapes[sizes.WARM_UP : -sizes.CHECKED]
    assert timed[::2] == timed[1::2] and len(set(shapes)) == len(shapes) - 2
    assert len(timings.new) == len(timings.repeated) == 2


def test_a_wrong_result_at_a_new_size_is_an_error(monkeypatch):
    doubled = lambda plain: lambda token, caches: plain(token * 2, caches)
    monkeypatch.setitem(sizes_worker.ENGINES, "doubled", doubled)
    with pytest.raises(SystemExit, match="differs from eager"):
        sizes_worker.measure("doubled", sizes_worker.decode_lengths, count=1)


def test_one_stall_shows_in_the_totals_and_not_in_the_median():
    timings = sizes.Timings(new=[2e-3, 4e-3, 34e-3], repeated=[1e-3, 2e-3, 1e-3], translations=1)
    assert sizes.figures(timings) == ["4.00", "1.00", "2.00x", "10.00x", "1"]


def test_the_command_for_new_sizes_gives_a_table():
    done = python("-m", "benchmarks.sizes", "-e", "sotjit", "-w", "decode_lengths", "--sizes=3")
    row = done.stdout.splitlines()[-1]
    assert row.startswith("| decode_lengths | sotjit |") and row.endswith("x | 0 |")


def test_the_command_for_start_up_gives_a_table():
    row = python("-m", "benchmarks.startup", "-w", "layers_10").stdout.splitlines()[-1]
    assert row.startswith("| layers_10 | 1 |") and row.endswith("s | 1 and 1 |")


def test_the_command_for_programs_gives_times_and_memory():
    options = "-e", "eager,sotjit", "-w", "lbfgs", "--rounds=1"
    lines = python("-m", "benchmarks.programs", *options).stdout.splitlines()
    times, peaks = (line.split(" | ")[1:] for line in lines if line.startswith("| lbfgs |"))
    assert float(times[2].rstrip("x")) == pytest.approx(float(times[0]) / float(times[1]), 0.05)
    assert float(peaks[1]) > float(peaks[2].rstrip(" |")) > 100


def test_a_program_can_be_run_whole():
    done = python("-m", "benchmarks.programs", "--whole", "-w", "pinn", "--steps=2")
    assert re.search(r"\| pinn \| [\d.]+ \| [\d.]+ \| [\d.]+x \|", done.stdout)


def test_a_whole_run_must_start_and_end_as_eagers_does():
    losses = np.linspace(9, 1, 8)
    assert programs.follows(losses * 1.001, losses)
    assert not programs.follows(np.array([*losses[:6], 3, 3]), losses)
    assert not programs.follows(np.array([9.1, *losses[1:]]), losses)


def test_each_program_but_the_solvers_has_a_twin():
    names = {path.stem for path in programs.SCRIPTS.glob("*.py")}
    assert names - programs.SOLVERS.keys() == set(programs.PROGRAMS)


SHADOWING_PROGRAM = """
import contextlib, sys
STEPS, scale, offset = 3, 2, 0

@contextlib.contextmanager
def shifted():
    global offset
    offset = 100
    yield
    offset = 0

def batch(number):
    return number + offset, scale

def total(values):
    return sum(values) * scale + offset

@shifted()
def step(number, scale):
    scale_, scale, sum = 1, scale + 1, 5
    results = [number * scale for _ in range(2)]
    return total([*results, sum, scale_])

if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(STEPS)])
"""


@pytest.mark.parametrize("form", inlining.FORMS)
def test_an_inline_loop_prints_what_its_program_does(form):
    variant = inlining.inline(SHADOWING_PROGRAM, form)
    assert "def step" not in variant and "with shifted():" in variant
    assert python("-c", variant).stdout.splitlines()[-1] == "[112.0, 124.0, 136.0]"
    assert python("-c", SHADOWING_PROGRAM).stdout == "[112.0, 124.0, 136.0]\n"


def test_a_program_that_cannot_be_inlined_is_refused():
    early = SHADOWING_PROGRAM.replace("    results =", "    if number: return 0\n    results =")
    with pytest.raises(ValueError, match="one `return`"):
        inlining.inline(early, "main")
    with pytest.raises(ValueError, match="both use main"):
        inlining.inline(SHADOWING_PROGRAM.replace("total", "main"), "main")


def test_the_inline_loops_can_be_written_to_a_folder(tmp_path):
    python("-m", "benchmarks.auto", "--write-loops", tmp_path / "loops")
    variants = [compile(path.read_text(), path, "exec") for path in tmp_path.glob("loops/*")]
    assert len(variants) == len(auto.LOOPS) * len(inlining.FORMS)


def test_the_command_for_auto_gives_a_table_for_each_part():
    options = "-w", "lbfgs,pure_python", "--forms=fit", "--steps=2", "--share=0.01", "--repeats=1"
    text = python("-m", "benchmarks.auto", *options).stdout
    assert re.search(r"\| lbfgs \| [\d.]+ s \| [\d.]+x \| [\d.]+x \|", text)
    assert re.search(r"\| share of the original's \|  \|  \| [\d.]+ \|", text)
    assert re.search(r"\| pure_python \| [\d.]+ s \| [\d.]+ s \| [\d.]+x \|", text)


def test_a_run_under_auto_that_fails_or_differs_gets_no_figure(tmp_path):
    sources = {"right": "print([1])", "wrong": "print([2])", "failed": "raise ValueError"}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    commands = [[tmp_path / f"{name}.py"] for name in sources]
    right, *others = outcomes = auto.compare(commands[0], commands, auto.is_close, repeats=1)
    assert right.difference == 0 and others == ["wrong", "failed"]
    assert auto.mean_speed_up(outcomes) is None


def test_each_script_for_auto_has_a_short_run():
    assert {path.stem for path in auto.FOLDER.glob("*.py")} == auto.SHORT.keys()


def test_a_table_replaces_only_its_own_section(tmp_path):
    page, layout = tmp_path / "page.md", "Before\n<!-- a -->\n{}\n<!-- end of a -->\nAfter\n"
    page.write_text(layout.format("old"))
    pages.write_section(page, "a", pages.table(["Name", "Figure"], [["x", 1]]))
    with pytest.raises(ValueError, match="no section that is marked 'b'"):
        pages.write_section(page, "b", "lost")
    assert page.read_text() == layout.format("| Name | Figure |\n| --- | ---: |\n| x | 1 |")
