import pytest

from sotjit.diagnostics import wording


@pytest.mark.parametrize(
    ("guard", "found", "expected"),
    [
        ("x.shape == [8, 4]", "[8, 5]", ("x.shape[1] == 4", "4", "5")),
        ("x.shape == [8, 4]", "[8]", ("x.shape == [8, 4]", "[8, 4]", "[8]")),
        ("len(x.shape) == 3", "[7, 7]", ("len(x.shape) == 3", "3", "2")),
        ("type(k) is int", "<Tensor object>", ("type(k) is int", "int", "Tensor")),
        ("self.__dict__['axis'] is None", "1", ("self.axis is None", "None", "1")),
        (f"((0.5) * p).hex() == '{(0.25).hex()}'", "1.0", ("(0.5 * p) == 0.25", "0.25", "1.0")),
        ("not (n == 3)", "3", ("not (n == 3)", None, "3")),
        ("not range(n)[2:]", "range(0, 3)", ("len(range(n)) <= 2", None, "range(0, 3)")),
        ("s == \"a.hex() == 'b'\"", "''", ("s == \"a.hex() == 'b'\"", "\"a.hex() == 'b'\"", "''")),
    ],
)
def test_a_failed_guard_reads_in_the_users_terms(guard, found, expected):
    assert wording.change(guard, found) == expected


def test_guards_on_the_users_values_are_told_from_the_rest():
    routine = ["type(self.w) is EagerParamBase", "F is paddle.nn.functional", "len(args) == 1"]
    guards = ["self.a.b == 2", *routine, "self.w.shape == [4]", "x.shape == [8]", "self.a.b == 2"]
    assert wording.sort_guards(guards) == (
        ["x.shape[0] == 8", "self.a.b == 2"],
        ["self.w.shape[0] == 4"],
        routine,
    )
