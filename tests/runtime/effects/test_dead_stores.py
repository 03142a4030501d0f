"""A fragment leaves out a store to a dict that it overwrites before anything can see it."""

from support.case_values import vec
from support.tracing import check, jit

from sotjit.values.containers import Mapping


def test_the_last_value_takes_the_first_place():
    def step(x, state):
        for turn in range(3):
            state["latest"] = {"turn": turn}
            state[f"key {turn}"] = x + turn
            if turn == 1:
                state["moved"] = 1
                del state["moved"]
            state["moved"] = turn
        return x * 2

    check(step, vec(1, 2), {})
    found, expected = {}, {}
    jit(step)(vec(1), found), step(vec(1), expected)
    assert [*found] == [*expected] and found["latest"] == {"turn": 2}


def test_an_overwritten_value_is_never_built(monkeypatch):
    def step(x, state):
        for turn in range(20):
            state["latest"] = {"turn": turn}
        return x * 2

    built, create = [], Mapping.create
    monkeypatch.setattr(Mapping, "create", lambda *args: built.append(None) or create(*args))
    jit(step)(vec(1), state := {})
    assert state == {"latest": {"turn": 19}} and len(built) == 1
