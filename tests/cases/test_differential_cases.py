"""Each case is run plain and decorated, and all that it observed must be the same."""

import pytest
from cases import differential_cases

import sotjit
from conformance.forced_auto import Switch, forced
from sotjit.diagnostics.comparison import Comparison

CASES = {name[5:]: case for name, case in vars(differential_cases).items() if name[:5] == "case_"}
NO_GRAPH = {"gen_coroutines_interleave"}


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize("name", CASES)
def test_a_case_equals_eager(name, backend, capsys):
    expected, printed = CASES[name](lambda fn: fn), capsys.readouterr().out
    sotjit.reset()
    actual = CASES[name](sotjit.symbolic_translate(backend=backend))
    assert Comparison().difference(actual, expected, "result") is None
    assert capsys.readouterr().out == printed
    assert (sotjit.stats().graphs > 0, sotjit.stats().fallbacks) == (
        (False, 1) if name in NO_GRAPH else (True, 0)
    )


@pytest.mark.parametrize("name", CASES)
def test_a_case_equals_eager_wherever_auto_switches(name, capsys):
    expected, printed = CASES[name](lambda fn: fn), capsys.readouterr().out
    sotjit.reset()
    for switch in Switch(1, 1), Switch(2, 3):  # `python -m conformance --auto` tries more.
        with forced(switch, "eager"):
            actual = CASES[name](lambda fn: fn)
        assert Comparison().difference(actual, expected, "result") is None
        assert capsys.readouterr().out == printed
    assert sotjit.stats().cache_hits > 0
