"""Lets a loop write an input's new contents over the old, if nothing reads those later."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.schedule.steps import Call
from sotjit.prims.primitives import CHECK


def donate_inputs(steps: Sequence[Loop | Call]) -> list[Loop | Call]:
    """The last steps copy each "update" buffer to its input. Those that must stay use the arena."""
    copies: dict[Buffer, Loop] = {}
    users: dict[Buffer, list[int]] = {}
    last_check = -1
    for at, step in enumerate(steps):
        if isinstance(step, Loop) and any(buffer.space == "input" for buffer in step.written):
            copies[step.buffers[0]] = step
            continue
        for buffer in dict.fromkeys(step.buffers):
            users.setdefault(buffer, []).append(at)
        last_check = at if isinstance(step, Call) and step.prim is CHECK else last_check

    done: set[Loop | Call] = set()
    for new, copy in copies.items():
        (old,), (at, *others) = copy.written, users[new]
        loop, new.space = steps[at], "arena"
        if others or at < max([last_check, *users.get(old, ())]) or not isinstance(loop, Loop):
            continue
        (place,) = (each._replace(buffer=old) for each in loop.operands if each.buffer is new)
        reads = {k for k, each in enumerate(loop.operands) if each.buffer is old}
        if all(loop.operands[k] == place for k in reads) and reads.isdisjoint(loop.indirect):
            loop.operands = [place if each.buffer is new else each for each in loop.operands]
            done.add(copy)
    return [step for step in steps if step not in done]
