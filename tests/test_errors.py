import traceback
import warnings

import paddle
import pytest

import sotjit


def inner(x, w):
    return paddle.matmul(x, w)


def middle(x, w):
    return inner(x + 1, w) * 2


def outer(x, w):
    return middle(x * 2, w).sum()


class Model(paddle.nn.Layer):
    def forward(self, x, w):
        return outer(x, w)


def failure(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    return caught.value


@pytest.mark.parametrize("target", [outer, Model()], ids=["function", "layer"])
@pytest.mark.parametrize("way", ["decorator", "to_static"])
def test_a_shape_mistake_reads_as_in_eager(target, way):
    args = paddle.ones([2, 3]), paddle.ones([4, 5])
    eager = failure(target, *args)
    sotjit.install()
    try:
        if way == "decorator":
            translated = sotjit.symbolic_translate(target)
        else:
            translated = paddle.jit.to_static(Model() if isinstance(target, Model) else target)
        errors = [failure(translated, *args) for _ in range(2)]
    finally:
        sotjit.uninstall()

    def users_lines(error):
        frames = traceback.extract_tb(error.__traceback__)
        return [(frame.name, frame.line) for frame in frames if frame.filename == __file__]

    def length(error):
        return "".join(traceback.format_exception(error)).count("\n")

    for error in errors:
        assert (type(error), str(error)) == (type(eager), str(eager))
        assert users_lines(error) == users_lines(eager)
        assert length(error) <= length(eager) + 6


def test_graph_break_error_gives_the_line_reason_and_hint():
    def branchy(x):
        return x if x.sum() > 0 else -x

    error = failure(sotjit.symbolic_translate(branchy, full_graph=True), paddle.ones([2]))
    assert isinstance(error, sotjit.GraphBreakError)
    assert str(error).splitlines() == [
        f"{__file__}:{branchy.__code__.co_firstlineno + 1}: {error.reason}",
        "    return x if x.sum() > 0 else -x",
        f"Hint: {error.hint}",
    ]
    assert len(traceback.extract_tb(error.__traceback__)) <= 3


def broken_backend(graph):
    raise KeyError("no such kernel")


def test_an_internal_error_warns_once_and_doubles_no_effect(monkeypatch):
    monkeypatch.setenv("SOTJIT_STRICT", "0")
    log = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fn in (lambda x: (log.append(1), x + 1)[1], lambda x: (log.append(2), x * 2)[1]):
            assert sotjit.symbolic_translate(fn, backend=broken_backend)(paddle.ones([])) == 2
    (warning,) = caught
    assert log == [1, 2] and warning.category is sotjit.SotjitWarning
    assert "no such kernel" in str(warning.message) and "`sotjit info`" in str(warning.message)


def test_strict_raises_an_internal_error_with_its_cause():
    translated = sotjit.symbolic_translate(lambda x: x + 1, backend=broken_backend)
    error = failure(translated, paddle.ones([2]))
    assert isinstance(error, sotjit.InternalError) and isinstance(error.__cause__, KeyError)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: sotjit.symbolic_translate(outer, bakend="eager"), "bakend"),
        (lambda: sotjit.symbolic_translate(backend="egaer"), "'egaer'.*'eager'"),
        (lambda: sotjit.symbolic_translate(precision="fp8"), "'fp8'.*'bf16'"),
        (lambda: sotjit.symbolic_translate("native"), "callable, not str 'native'"),
        (lambda: sotjit.explain(3), "callable, not int 3"),
    ],
)
def test_a_wrong_option_or_target_is_named_at_once(call, named):
    with pytest.raises((TypeError, ValueError), match=named):
        call()
