"""Donation: writes an updated input in place, where nothing reads its old contents later.

The scheduler always computes new contents in an "update" buffer, and copies them at the end:

    before:  new = w - lr * g;  w = copy(new)
    after:   w = w - lr * g
"""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.schedule.launches import KernelCall
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.prims.primitives import CHECK


def donate_inputs(launches: Sequence[Loop | KernelCall]) -> list[Loop | KernelCall]:
    """The launches, rewritten to update inputs in place wherever that is safe."""
    return _patch_in_place(_compute_in_place(launches))


def _copied(launch: Loop | KernelCall) -> tuple[Buffer, Buffer] | None:
    """The source and target buffers if the launch only copies one whole buffer, or else None."""
    if isinstance(launch, KernelCall) or len(launch.body) != 1 or len(launch.operands) != 2:
        return None
    (source, *read), (target, *written) = launch.operands
    is_whole = read == written == [0, (1,)] and not launch.stores[0].combine
    if source and target and is_whole and launch.extents[0] == source.size == target.size:
        return source, target
    return None


def _patch_in_place(launches: Sequence[Loop | KernelCall]) -> list[Loop | KernelCall]:
    """Drop the copies around a write to part of an input, so that it goes to the input itself.

    If a later check fails, the front end's rollback restores the input.
    """
    last = {
        x: launch
        for launch in launches
        for x in launch.buffers
        if x not in launch.written or x.replaces
    }
    replacements: dict[Buffer, Buffer] = {}
    result = []
    for launch in launches:
        if pair := _copied(launch):
            source, target = pair
            home = replacements.get(source, source)
            if home is target and source.replaces:
                continue
            if home is target.replaces and last[source] is launch:
                replacements[target] = home
                continue
        result.append(launch)
    for buffer in last:
        buffer.space = "arena" if buffer.replaces else buffer.space
    return [launch.moved(replacements) for launch in result] if replacements else result


def _compute_in_place(launches: Sequence[Loop | KernelCall]) -> list[Loop | KernelCall]:
    """Make the loop that computes an input's new contents store them in the input itself.

    That needs the loop to come after every other reader of the input and after every check, and to
    read each element only where it writes it. Other updates stay in the arena, and are copied.
    """
    copies: dict[Buffer, Loop] = {}
    users: dict[Buffer, list[int]] = {}
    last_check = -1
    for at, launch in enumerate(launches):
        if isinstance(launch, Loop) and any(buffer.space == "input" for buffer in launch.written):
            copies[launch.buffers[0]] = launch
            continue
        for buffer in dict.fromkeys(launch.buffers):
            users.setdefault(buffer, []).append(at)
        last_check = at if isinstance(launch, KernelCall) and launch.prim is CHECK else last_check

    done: set[Loop | KernelCall] = set()
    for new, copy in copies.items():
        (old,), (at, *others) = copy.written, users[new]
        loop, new.space = launches[at], "arena"
        if others or at < max([last_check, *users.get(old, ())]) or not isinstance(loop, Loop):
            continue
        (place,) = (each._replace(buffer=old) for each in loop.operands if each.buffer is new)
        reads = {k for k, each in enumerate(loop.operands) if each.buffer is old}
        if all(loop.operands[k] == place for k in reads) and reads.isdisjoint(loop.indirect):
            loop.operands = [place if each.buffer is new else each for each in loop.operands]
            done.add(copy)
    return [launch for launch in launches if launch not in done]
