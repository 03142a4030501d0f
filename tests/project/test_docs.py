"""Runs the manual's examples. A block that opens with ```python fragment is only parsed."""

import ast
import dis
import functools
import io
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.manual import BLOCK, blocks_of, run_examples, script_of

import sotjit
from sotjit import config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FILE_TYPES = ".py", ".c", ".h", ".pth"
# The examples' own files, and variables that are named like one of sotjit's modules.
USERS_FILES = "chat.py", "tour.py", "det/__init__.py", "det/det.h"
VARIABLES = "config", "heap", "model"


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_parses_and_links_lead_somewhere(page):
    for block in blocks_of(page, "python"):
        ast.parse(block)

    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", re.sub(r"`.*?`", "", prose_of(page)))
    assert [link for link in links if not leads_somewhere(link)] == []


@functools.cache
def source_paths():
    """Every source file, and every folder that has one, as `/sotjit/graph/` or `/setup.py`."""
    folders = "sotjit", "tests", "benchmarks", "conformance", "examples", "docs"
    files = [*ROOT.glob("*.py"), *(x for name in folders for x in (ROOT / name).rglob("*.*"))]
    files = [file.relative_to(ROOT) for file in files if file.suffix not in (".pyc", ".so")]
    return {f"/{file}" for file in files} | {f"/{x}/" for file in files for x in file.parents}


def is_stale_path(text):
    """A page may shorten a path from the left, and write `N/` for `backends/native/`."""
    if text in USERS_FILES or not re.fullmatch(r"[\w/]+(/|\.py|\.c|\.h)", text):
        return False
    tail = "/" + re.sub("^N/", "backends/native/", text)
    return not any(path.endswith(tail) for path in source_paths())


def is_stale_name(text):
    """Whether `text` starts with `module.name`, and no module of that name has such a name."""
    match = re.match(r"(\w+(?:\.\w+)+)(\(|$)", text)
    if not match or match[1].endswith(FILE_TYPES):
        return False
    first, *rest = match[1].split(".")
    if first == "sotjit" and rest[0] in config.LOG_TOPICS:  # A logger's name.
        return False
    if first in ("sotjit", "paddle"):
        try:
            pkgutil.resolve_name(match[1])
        except (ImportError, AttributeError):
            return True
        return False
    ends = f"/{first}.py", f"/{first}/__init__.py"
    files = [path for path in source_paths() if path.startswith("/sotjit") and path.endswith(ends)]
    if not files or first in VARIABLES:
        return False
    return not any(rest[0] in names_in(ROOT / path[1:]) for path in files)


def names_in(file):
    """What a module defines or imports, with its classes' methods and a package's modules."""
    nodes = ast.walk(ast.parse(file.read_text("utf-8")))
    names = {getattr(node, "name", None) or getattr(node, "id", None) for node in nodes}
    return names | {path.stem for path in file.parent.iterdir() if file.stem == "__init__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_and_names_in_the_text_exist(page):
    quoted = re.findall(r"`([^`]+)`", prose_of(page))
    assert [text for text in quoted if is_stale_path(text) or is_stale_name(text)] == []


def test_a_stale_path_or_name_is_noticed():
    assert all(map(is_stale_path, ["graph/gone.py", "N/gone/", "raph/ir.py", "guards/ir.py"]))
    assert all(map(is_stale_name, ["sotjit.gone", "psdb.gone(x)", "sotjit.parallel.gone"]))
    assert not any(map(is_stale_path, ["graph/ir.py", "N/kernels/", "_hook.c"]))
    assert not any(map(is_stale_name, ["sotjit.load", "psdb.print(x)", "paddle.grad"]))


def test_the_tour_quotes_the_real_logs(tmp_path):
    def without_numbering(text):
        """Times, digests, the generated names and the count of routine checks may vary."""
        return re.sub(r"\b[krc]\d+\b|\d+(?= ms| routine)|(?<=\()[0-9a-f]{12}", "N", text)

    page = ROOT / "docs/tour.md"
    source, (command,) = blocks_of(page, "python")[0], blocks_of(page, "sh")
    (tmp_path / "tour.py").write_text(source)
    topics = re.match(r"SOTJIT_LOG=(\S+)", command)[1]
    variables = {"SOTJIT_LOG": topics, "SOTJIT_CACHE_DIR": str(tmp_path), "SOTJIT_SELF_CHECK": "0"}
    done = subprocess.run(
        [sys.executable, "tour.py"],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    logged, quotes = without_numbering(done.stderr), blocks_of(page, "text")
    assert len(quotes) == 7
    assert [quote for quote in quotes if without_numbering(quote) not in logged] == [], done.stderr
    assert logged.count("compiled loop") == 4 + 1  # The second graph has one.
    if sys.version_info[:2] == (3, 11):
        dis.dis(compile(source, "tour.py", "exec"), file=(listing := io.StringIO()))
        assert all(line in listing.getvalue() for line in blocks_of(page, "dis")[0].splitlines())


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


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
    assert len(shown) == 3 and set(shown) <= set(str(before).splitlines())
    assert len(after.graphs) == 1 and not (after.breaks or after.fallbacks or after.recompiles)
    assert printed_after == pytest.approx(printed_before, abs=2e-3)
    for name, block in zip(("train_before.py", "train_after.py"), blocks_of(page, "python")[1:]):
        assert block in Path(name).read_text()


def test_the_demo_runs(capsys):
    sotjit.reset()
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert output.startswith("2 graphs, 1 break") and "speed-up: " in output
