import html
import importlib.util
import logging

import paddle
import pytest
from support.tracing import jit

import sotjit
from sotjit.directives import user_code
from sotjit.directives.graph_breaks import BRANCH
from sotjit.report import page

SOURCE = """import dataclasses
def clamp(x):
    if x.sum() > 0:  # <b>
        return x + 1
    return x

def twice(x):
    return clamp(x) * x.max().item()

def lazily(x):
    yield clamp(x)

def total(x):
    return sum(lazily(x))

@dataclasses.dataclass
class Boxed:
    x: object

    def __post_init__(self):
        self.x = clamp(self.x)

def boxed(x):
    return Boxed(x).x

def stacked(items):
    return sum(items) * 2
"""
X = paddle.ones([2])


@pytest.fixture(params=["site-packages", "target"])
def library(request, tmp_path, monkeypatch):
    """As pip leaves it, in its usual folder or with `--target`."""
    sotjit.reset()
    folder = tmp_path / request.param
    (folder / "shelf-1.dist-info").mkdir(parents=True)
    (folder / "shelf-1.dist-info/RECORD").write_text("shelf.py,,\n")
    monkeypatch.syspath_prepend(folder)
    return imported(folder / "shelf.py")


def imported(path):
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def line_of(fn, offset=1):
    return __file__, fn.__code__.co_firstlineno + offset


@pytest.mark.parametrize("name", ["clamp", "twice", "total", "boxed"])
def test_a_break_in_a_package_has_the_users_line_too(library, name):
    def fn(x):
        return getattr(library, name)(x) * 2

    report = sotjit.explain(jit(fn), X)
    assert (report.breaks[0].filename, report.breaks[0].lineno) == (library.__file__, 3)
    assert {stop.caller for stop in report.breaks} == {line_of(fn)}
    assert "shelf" in report.breaks[0].hint and "paddle.where" not in report.breaks[0].hint
    markup = page.render(report.fragments)
    for shown in (str(report), html.unescape(markup)):
        assert f"test_packages.py:{line_of(fn)[1]}" in shown and "inside shelf" in shown
        assert "return getattr(library, name)(x) * 2" in shown and "if x.sum() > 0:" in shown
    assert "# &lt;b&gt;" in markup and "# <b>" not in markup


def test_the_line_may_lie_outside_the_decorated_function(library):
    def fn():
        return jit(library.twice)(X)

    with sotjit.record() as report:
        fn()
    assert [stop.caller for stop in report.breaks] == [line_of(fn)] * 2
    assert str(report).count("Break at") == 1 and "2 lines cause a break" in str(report)


def test_a_forbidden_break_names_both_lines(library):
    def fn(x):
        return library.clamp(x)

    with pytest.raises(sotjit.GraphBreakError, match="shelf.py:3: .*called from") as caught:
        sotjit.symbolic_translate(fn, full_graph=True)(X)
    assert caught.value.caller == line_of(fn)


def test_the_users_line_is_looked_for_only_if_it_will_be_shown(library, monkeypatch, caplog):
    def fn(x):
        return library.clamp(x)

    with monkeypatch.context() as patch:
        patch.delattr(user_code, "caller_of")
        assert jit(fn)(X).tolist() == [2, 2] and sotjit.stats().breaks == 1
    sotjit.reset()
    caplog.set_level(logging.INFO, "sotjit.breaks")
    jit(fn)(X)
    assert f"called from {__file__}:{line_of(fn)[1]}" in caplog.text


def test_a_recompile_in_a_package_gets_a_hint_for_its_caller(library):
    with sotjit.record() as report:
        for length in (1, 2):
            jit(library.stacked)([X] * length)
    assert "inside shelf, len(items) changed" in str(report)
    assert "what you pass to shelf" in str(report)


def test_the_users_file_beside_a_package_is_theirs(tmp_path, monkeypatch):
    (tmp_path / "shelf-1.dist-info").mkdir()
    (tmp_path / "shelf-1.dist-info/RECORD").write_text("shelf.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    (stop,) = sotjit.explain(jit(imported(tmp_path / "mine.py").clamp), X).breaks
    assert stop.caller is None and stop.hint == BRANCH.hint
