"""Random programs against eager. SOTJIT_FUZZ_EXAMPLES sets the length of a new, unseeded search."""

import contextlib
import io
import os
import random
import warnings

import hypothesis
import paddle
import pytest
from hypothesis import strategies
from support.random_programs import PRELUDE, Writer

import sotjit

EXAMPLES = int(os.environ.get("SOTJIT_FUZZ_EXAMPLES", 0))


def snapshot(value, seen):
    """The value as plain data, which also shows which of its parts are one object."""
    if isinstance(value, int | str | float | None):
        return value
    if isinstance(value, tuple):
        return [snapshot(item, seen) for item in value]
    if id(value) in seen:
        return f"object {list(seen).index(id(value))}"
    seen[id(value)] = value
    if isinstance(value, paddle.Tensor):
        return ["tensor", value.stop_gradient, *value.tolist()]
    if isinstance(value, BaseException):
        text = "" if "paddle" in str(value).lower() else str(value)
        return [type(value).__name__, text, snapshot(value.__context__, seen)]
    if isinstance(value, set):
        return sorted(value)
    if callable(value):
        with contextlib.suppress(NameError):
            return value()
        return "unbound"
    parts = value if isinstance(value, list) else getattr(value, "__dict__", value).items()
    return [type(value).__name__, *(snapshot(part, seen) for part in parts)]


def flat(data):
    return (
        [leaf for item in data for leaf in flat(item)] + ["]"] if isinstance(data, list) else [data]
    )


def nearly(facts):
    close = lambda fact: pytest.approx(fact, rel=1e-3, abs=1e-4, nan_ok=True)
    return [close(fact) if type(fact) is float else fact for fact in facts]


def observe(code, seed, decorate):
    namespace, rng = {"__name__": "generated"}, random.Random(seed)
    exec(code, namespace)
    program, box_class = decorate(namespace["program"]), namespace["Box"]
    items, table, seen, results = [3, 1, 2], {"a": 1, "b": 2}, {1}, []
    box = box_class(1, None)
    paddle.seed(seed)
    for _ in range(5):
        size = rng.choice([3, 3, 4, 5])
        base, box.tensor = (
            paddle.to_tensor([rng.uniform(-2, 2) for _ in range(n)]) for n in (size + 1, size)
        )
        x = base[1:] if rng.random() < 0.3 else base[1:].clone()
        y = rng.choice([x, base[:-1], x * -1, x * 2])
        more = rng.choice([items, [5, 4], []])
        other = rng.choice([box, box_class(2, x)])
        index, kept = paddle.to_tensor([rng.choice([0, 1, 2, 9])]), []
        args = (
            x,
            y,
            rng.randrange(4),
            rng.randrange(3),
            items,
            more,
            table,
            seen,
            box,
            other,
            index,
            kept,
        )
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                outcome = program(*args)
            except sotjit.InternalError:
                raise
            except Exception as error:
                outcome = error
        state = namespace["G"], box_class.shared, printed.getvalue(), paddle.rand([1]), base
        results.append(snapshot((outcome, args, state, paddle.is_grad_enabled()), {}))
        outcome = None
        del items[rng.choice([3, 6]) :]
        namespace["G"] = rng.choice([namespace["G"], 2])
    return flat(results)


@hypothesis.settings(
    max_examples=EXAMPLES or 40,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(strategies.integers(0, 2**31))
def test_a_random_program_behaves_as_in_eager(seed):
    source = Writer(random.Random(seed)).program()
    hypothesis.note(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            code = compile(PRELUDE + source, "generated.py", "exec")
        except SyntaxError:  # Such as `:=` in a comprehension's iterable.
            hypothesis.reject()
        sotjit.reset()
        backend = "native" if seed % 4 == 0 else "eager"
        expected = observe(code, seed, lambda program: program)
        actual = observe(code, seed, sotjit.symbolic_translate(backend=backend))
    assert actual == nearly(expected)
    assert sotjit.stats().graphs > 0
