"""What the manual of commit c5e7dc5 documents is still there. Additions are fine."""

import inspect
import pkgutil
import re
import unittest

import paddle
import pytest

import sotjit
from sotjit import cli

OPTIONS = 'backend="auto", dynamic=None, freeze=False, precision="fp32"'
MODES = 'modes=("fp32", "fp16", "mixed"), rtol=None, atol=None, backend="auto"'
PLANNING = 'mode="semi_auto", dataset="data_parallel"'
ASSERTIONS = {
    "assert_results": "fn, /, *args, **kwargs",
    "assert_results_with_side_effects": "fn, /, *args, **kwargs",
    "assert_modes": f"fn, /, *args, {MODES}, **kwargs",
}
SIGNATURES = {
    "sotjit:symbolic_translate": f"target=None, *, full_graph=False, {OPTIONS}",
    "sotjit:install": f"*, {OPTIONS}",
    "sotjit:uninstall": "",
    "sotjit:add_break_graph_function": "fn",
    "sotjit:disable": "fn",
    "sotjit:reset": "",
    "sotjit:stats": "",
    "sotjit:explain": "fn, /, *args, **kwargs",
    "sotjit:record": "",
    "sotjit:Report.save_html": "self, path",
    "sotjit:shard_guard": "index=-1, stage=-1",
    "sotjit:shard": "op_or_layer, strategy",
    "sotjit:fp16_guard": "",
    "sotjit.psdb:breakgraph": "",
    "sotjit.psdb:fallback": "recursive=False",
    "sotjit.psdb:check_no_breakgraph": "fn",
    "sotjit.psdb:check_no_fallback": "fn",
    "sotjit.psdb:print": "*args, **kwargs",
    "sotjit.psdb:assert_true": "condition",
    "sotjit.psdb:in_sot": "",
    **{f"sotjit.testing:{name}": text for name, text in ASSERTIONS.items()},
    **{f"sotjit.testing:TestCaseBase.{name}": text for name, text in ASSERTIONS.items()},
    "sotjit.parallel:plan": f"fn, *args, devices, {PLANNING}",
    "sotjit.parallel:parallelize": f"fn, *, {PLANNING}",
    "sotjit.parallel:pipeline": 'fn, *, micro_batches, reduction="mean", backend="auto"',
    "sotjit.parallel:gather": "parameter, piece=None",
    "sotjit.backends.eager:compile_graph": "graph",
}
CLASSES = {
    "sotjit:GraphBreakError": RuntimeError,
    "sotjit:InternalError": RuntimeError,
    "sotjit:SotjitWarning": UserWarning,
    "sotjit:Stats": object,
    "sotjit.parallel:Plan": object,
    "sotjit.parallel:PlanError": ValueError,
    "sotjit.parallel:RankError": RuntimeError,
    "sotjit.testing:TestCaseBase": unittest.TestCase,
}


def by_position(parameters):
    return [each for each in parameters if each.kind < inspect.Parameter.KEYWORD_ONLY]


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_function_takes_the_same_arguments(path):
    released = inspect.signature(eval(f"lambda {SIGNATURES[path]}: None")).parameters
    today = {
        name: each.replace(annotation=each.empty)
        for name, each in inspect.signature(pkgutil.resolve_name(path)).parameters.items()
    }
    assert {name: today.get(name) for name in released} == dict(released)
    positional = by_position(released.values())
    assert by_position(today.values())[: len(positional)] == positional
    added = [each for name, each in today.items() if name not in released]
    assert all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in added)


@pytest.mark.parametrize("path", CLASSES)
def test_a_class_keeps_its_base(path):
    assert issubclass(pkgutil.resolve_name(path), CLASSES[path])


def test_a_star_import_gives_the_same_names():
    paths = [path.split(":") for path in (*SIGNATURES, *CLASSES)]
    names = {name.partition(".")[0] for module, name in paths if module == "sotjit"}
    assert names | {"parallel", "psdb", "testing"} <= set(sotjit.__all__) <= set(dir(sotjit))


def branch(x):
    y = x + 1
    return y * 2 if y.sum() > 0 else y


def gives_up(x):
    sotjit.psdb.fallback()
    return x


def assert_says_where_and_why(event, function, offset):
    assert (event.filename, event.lineno) == (__file__, function.__code__.co_firstlineno + offset)
    assert isinstance(event.reason, str) and event.reason and isinstance(event.hint, str)


def test_the_report_and_the_counters_have_their_attributes():
    sotjit.reset()
    translated = sotjit.symbolic_translate(branch)
    with sotjit.record() as report:
        for rows in (2, 2, 3):
            translated(paddle.ones([rows]))
    assert isinstance(report, sotjit.Report) and "x.shape[0] == 2" in report.guards
    assert_says_where_and_why(report.breaks[0], branch, 2)
    recompile = report.recompiles[0]
    assert (recompile.guard, recompile.old, recompile.new) == ("x.shape[0] == 2", "2", "3")
    assert (recompile.function, recompile.filename) == ("branch", __file__)
    assert recompile.lineno == branch.__code__.co_firstlineno and "symbolic" in recompile.hint
    first = report.fragments[0]
    assert first.seconds > 0 and first.run_seconds > 0 and first.calls == 2

    counts = sotjit.stats()
    assert (counts.translations, counts.cache_hits) == (len(report.fragments), 2)
    assert (counts.graphs, counts.breaks, counts.fallbacks) == (4, 2, 0)
    assert counts.native_ops + counts.eager_ops == sum(len(g.nodes) for g in report.graphs)


def test_explain_gives_the_result_and_the_fallbacks():
    x = paddle.ones([2])
    report = sotjit.explain(gives_up, x)
    assert report.result is x
    assert_says_where_and_why(report.fallbacks[0], gives_up, 1)


def test_a_forbidden_break_says_where_and_why():
    with pytest.raises(sotjit.GraphBreakError) as caught:
        sotjit.symbolic_translate(branch, full_graph=True)(paddle.ones([2]))
    assert_says_where_and_why(caught.value, branch, 2)


def test_a_plan_has_its_attributes():
    layer = sotjit.shard(paddle.nn.Linear(4, 4), ((2, 1), (1, 1)))
    options = dict(devices=2, mode="semi_auto", dataset="data_parallel")
    plan = sotjit.parallel.plan(layer, paddle.ones([2, 4]), **options)
    assert plan.strategies == {"linear": ((2, 1), (1, 1))}
    assert plan.outputs == [(2, 1)] and plan.cost > 0


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("backend", ["auto", "native", "pir", "eager"]),
        ("precision", ["fp32", "fp16", "bf16", "mixed"]),
        ("dynamic", [None, True, False]),
        ("freeze", [True, False]),
    ],
)
def test_an_option_takes_the_same_values(option, values):
    for value in values:
        sotjit.reset()
        double = sotjit.symbolic_translate(lambda x: x * 2, **{option: value})
        assert double(paddle.ones([2])).tolist() == [2, 2] and sotjit.stats().graphs == 1


@pytest.mark.parametrize(
    ("command", "words"),
    [([], {"run", "info", "cache"}), (["run"], {"--explain", "--html"}), (["cache"], {"clear"})],
)
def test_the_command_line_has_its_commands_and_flags(command, words, capsys):
    with pytest.raises(SystemExit) as caught:
        cli.main([*command, "--help"])
    assert caught.value.code == 0
    assert words <= set(re.findall(r"[\w-]+", capsys.readouterr().out))
