"""The registry of patches leaves Paddle as it was."""

import paddle
from paddle.jit import api
from paddle.jit.dy2static.program_translator import SymbolicStaticFunction

import sotjit
from sotjit.paddle_compat import patches
from sotjit.paddle_compat.patches import Group

OWNERS = (
    SymbolicStaticFunction,
    paddle.inference,
    paddle.inference.Config,
    paddle.nn.Layer,
    paddle.optimizer.Adam,
)


def attributes():
    return [dict(vars(owner)) for owner in OWNERS] + [list(api._save_pre_hooks)]


def test_restoring_undoes_one_group_and_uninstalling_all():
    before = attributes()
    sotjit.install(auto=True)
    try:
        assert all(now != then for now, then in zip(attributes(), before))
        patches.restore(Group.AUTO)
        assert [now == then for now, then in zip(attributes(), before)] == [0, 0, 0, 1, 1, 0]
        assert patches.is_applied(Group.TO_STATIC) and not patches.is_applied(Group.AUTO)
    finally:
        sotjit.uninstall()
    assert attributes() == before
