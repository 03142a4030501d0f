"""The registry of patches leaves their owners as they were."""

import pytest

from sotjit.paddle_compat import patches


class Base:
    inherited = "base"


class Owner(Base):
    own = staticmethod(len)


def test_restoring_undoes_one_group():
    before = dict(vars(Owner))
    for name in ("own", "own", "inherited"):
        patches.apply("first", Owner, name, "patched")
    patches.apply("second", Owner, "added", 1)
    with pytest.raises(ValueError, match="already patched for 'first'"):
        patches.apply("second", Owner, "own", 2)
    assert (Owner.own, Owner.inherited) == ("patched", "patched") and patches.is_applied("first")
    patches.restore("first")
    assert vars(Owner) == before | {"added": 1} and not patches.is_applied("first")
    patches.restore("second")
    assert vars(Owner) == before
