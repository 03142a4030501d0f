"""Runs the manual's examples. A block that opens with ```python fragment is only parsed."""

import ast
import re
import runpy
from pathlib import Path

import pytest
from support.manual import BLOCK, blocks_of, run_examples, script_of

import sotjit

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_parses_and_links_lead_somewhere(page):
    for block in blocks_of(page, "python"):
        ast.parse(block)
    prose = re.sub(r"`.*?`", "", BLOCK.sub("", page.read_text("utf-8")))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_walk_through_is_what_really_happens(monkeypatch, capsys):
    def run(name):
        sotjit.install()
        try:
            with sotjit.record() as report:
                runpy.run_path(name)
        finally:
            sotjit.uninstall()
        return report, [float(word) for word in capsys.readouterr().out.split()[1::2]]

    monkeypatch.chdir(ROOT / "examples")
    (before, printed_before), (after, printed_after) = run("train_before.py"), run("train_after.py")
    page = ROOT / "docs/graph-breaks.md"
    report = next(block for block in blocks_of(page, "text") if "train_before.py" in block)
    shown = [line for line in report.splitlines() if re.match("Br|Re", line)]
    assert len(shown) == 4 and set(shown) <= set(str(before).splitlines())
    assert len(after.graphs) == 1 and not (after.breaks or after.fallbacks or after.recompiles)
    assert printed_after == pytest.approx(printed_before, abs=2e-3)
    for name, block in zip(("train_before.py", "train_after.py"), blocks_of(page, "python")[1:]):
        assert block in Path(name).read_text()


def test_the_demo_runs(capsys):
    sotjit.reset()
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert output.startswith("2 graphs, 1 break") and "speed-up: " in output
