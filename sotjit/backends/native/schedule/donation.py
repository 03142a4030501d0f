"""Lets a loop write an input's new contents over the old, if nothing reads those later."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.prims.primitives import CHECK


def donate_inputs(steps: Sequence[Loop | KernelCall]) -> list[Loop | KernelCall]:
    return _patch_in_place(_compute_in_place(steps))


def _copied(step: Loop | KernelCall) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if the step only copies one to the other."""
    if isinstance(step, KernelCall) or len(step.body) != 1 or len(step.operands) != 2:
        return None
    (source, *read), (target, *written) = step.operands
    is_whole = read == written == [0, (1,)] and not step.stores[0].combine
    if source and target and is_whole and step.extents[0] == source.size == target.size:
        return source, target
    return None


def _patch_in_place(steps: Sequence[Loop | KernelCall]) -> list[Loop | KernelCall]:
    """An input need not be copied to be patched. The tracer sees to failures that come later."""
    last = {x: step for step in steps for x in step.buffers if x not in step.written or x.replaces}
    homes: dict[Buffer, Buffer] = {}
    result = []
    for step in steps:
        if pair := _copied(step):
            source, target = pair
            home = homes.get(source, source)
            if home is target and source.replaces:
                continue
            if home is target.replaces and last[source] is step:
                homes[target] = home
                continue
        result.append(step)
    for buffer in last:
        buffer.space = "arena" if buffer.replaces else buffer.space
    return [step.moved(homes) for step in result] if homes else result


def _compute_in_place(steps: Sequence[Loop | KernelCall]) -> list[Loop | KernelCall]:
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
        last_check = at if isinstance(step, KernelCall) and step.prim is CHECK else last_check

    done: set[Loop | KernelCall] = set()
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
