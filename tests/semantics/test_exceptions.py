"""The built-in exceptions that are more than their `args`."""

import builtins
import errno
import io
import pathlib

import paddle
import pytest
from support.tracing import check, jit

import sotjit

X = paddle.ones([2])
ATTRIBUTES = """args errno strerror filename filename2 name path msg code lineno text encoding
    object start end reason message""".split()


class WithInit(OSError):
    def __init__(self, what):
        super().__init__(errno.EIO, f"no {what}")
        self.what = what


class WithPlainInit(TimeoutError):
    def __init__(self, what, seconds):
        Exception.__init__(self, what)


CALLS = [
    (OSError, ("gone",), {}),
    (OSError, (errno.ENOENT, "gone"), {}),
    (OSError, (errno.EACCES, "no", "a.txt"), {}),
    (OSError, (errno.EEXIST, "no", "a", None, "b"), {}),
    (OSError, (errno.EIO, "no", None), {}),
    (TimeoutError, ("late",), {}),
    (BlockingIOError, (errno.EAGAIN, "later", 5), {}),
    (io.UnsupportedOperation, ("seek",), {}),
    (WithInit, ("disk",), {}),
    (WithPlainInit, ("late", 3), {}),
    (ModuleNotFoundError, ("no a",), {"name": "a"}),
    (SyntaxError, ("bad",), {}),
    (UnicodeDecodeError, ("utf-8", b"\xff", 0, 1, "bad"), {}),
    (UnicodeEncodeError, ("ascii", "é", 0, 1, "bad"), {}),
    (SystemExit, (3,), {}),
]


def describe(error):
    return type(error).__name__, str(error), [getattr(error, name, "-") for name in ATTRIBUTES]


@pytest.mark.parametrize("cls, args, kwargs", CALLS)
def test_one_that_is_caught_needs_no_break(cls, args, kwargs):
    def catch(x, args):
        try:
            raise cls(*args, **kwargs)
        except BaseException as error:
            return x + 1, describe(error)

    check(catch, X, args)


@pytest.mark.parametrize(
    "cls, args, kwargs",
    [
        *CALLS,
        (OSError, (errno.ENOENT, "gone", pathlib.PurePath("a")), {}),
        (SyntaxError, ("bad", ("a.py", 1, 2, "x y")), {}),
    ],
)
def test_one_that_is_returned_is_cpythons(cls, args, kwargs):
    report = sotjit.explain(jit(lambda x: (x + 1, cls(*args, **kwargs))), X)
    actual, expected = report.result[1], cls(*args, **kwargs)
    assert describe(actual) == describe(expected) and vars(actual) == vars(expected)
    assert (len(report.graphs), len(report.breaks)) == (1, 0)


def test_every_class_that_takes_a_message_is_captured():
    def catch_all(x, classes):
        for cls in classes:
            try:
                raise cls("message")
            except BaseException as error:
                x = x + len(error.args)
        return x

    found = [x for x in vars(builtins).values() if isinstance(x, type)]
    needs_more = UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError, BaseExceptionGroup
    check(
        catch_all, X, [x for x in found if issubclass(x, BaseException) > issubclass(x, needs_more)]
    )


def test_a_group_keeps_the_members_that_it_was_made_with():
    def group(x):
        members = [ValueError(1), TimeoutError("late")]
        made = BaseExceptionGroup("both", members)
        members.pop()
        return x + len(made.exceptions), made, members

    report = sotjit.explain(jit(group), X)
    total, made, members = report.result
    assert type(made) is ExceptionGroup and made.args[1] is members and not report.breaks
    assert (
        total.tolist() == [3, 3] and len(made.exceptions) == 2 and made.exceptions[0] is members[0]
    )


def test_the_number_picks_the_class_and_the_text_has_no_guard():
    @jit
    def handle(x, number, text):
        try:
            raise OSError(number, text)
        except FileNotFoundError as error:
            return x + 1, error.strerror
        except OSError as error:
            return x - 1, error.strerror

    calls = (errno.ENOENT, "a"), (errno.ENOENT, "b"), (errno.EIO, "c")
    with sotjit.record() as report:
        results = [handle(X, *call) for call in calls]
    assert [(x[0].item(), text) for x, text in results] == [(2, "a"), (2, "b"), (0, "c")]
    assert (len(report.graphs), len(report.breaks)) == (2, 0)


@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda: OSError(errno.ENOENT, "gone", "a"), FileNotFoundError),
        (lambda: OSError(text="a"), TypeError),
        (lambda: UnicodeDecodeError("a"), TypeError),
        (lambda: ExceptionGroup("none", []), ValueError),
    ],
)
def test_one_that_escapes_or_cannot_be_made_is_raised_by_cpython(make, expected):
    def fail(x, log):
        log.append(x + 1)
        raise make()

    messages, log = [], []
    with sotjit.record() as report:
        for version in (fail, jit(fail)):
            with pytest.raises(expected) as caught:
                version(X, log)
            messages.append(str(caught.value))
    assert messages[0] == messages[1] and len(log) == 2 and report.breaks
