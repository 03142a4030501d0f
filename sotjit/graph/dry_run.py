"""Dry runs: computes tensors of the graph under construction from the traced call's real data.

An op with no certain shape rule must run eagerly to show its results. Made-up operands could crash
its kernel, so it gets the operands that the program would give it. To find the operand of `trace`
in

    t1 = matmul(x, w)
    t2 = sum(x)
    t3 = tanh(t1)
    t4 = trace(t3)

a dry run executes only the backward slice of `t3`, and frees each tensor after its last use:

    t1 = matmul(x, w)
    t3 = tanh(t1)

It caches a few tensors as *snapshots*, so a later dry run that needs `t3` starts from there. They
are those that the traced code can still reach, and those that a node outside the slice reads.

A dry run has no side effects. It writes only to copies, its tensors have no hooks, and its random
ops draw from a private stream.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import paddle

from sotjit.graph import eager_probe, sizes, tapes
from sotjit.graph.aliases import AliasSets
from sotjit.graph.ir import Node, Var, leaves
from sotjit.paddle_compat import generator
from sotjit.paddle_compat.tensors import byte_offset, is_initialized

# The oldest snapshots are evicted while both of these limits are exceeded.
MAX_SNAPSHOTS, MAX_SNAPSHOT_BYTES = 8, 64 << 20


class NoData(Exception):
    """A dry run cannot compute a tensor, for lack of an input's data or without a side effect."""


class Snapshot(NamedTuple):
    """A tensor's contents as cached by a dry run. Nothing ever overwrites them."""

    data: paddle.Tensor
    writes: int  # How many nodes had written its memory by then.
    size: int  # In bytes.


class DryRun:
    """Computes the real contents of tensors in a graph that is still being built.

    `nodes` and `alias_sets` are shared with the `GraphBuilder`, which keeps adding to them.
    """

    def __init__(self, nodes: Sequence[Node], alias_sets: AliasSets) -> None:
        self.nodes, self.alias_sets = nodes, alias_sets
        self.inputs: dict[Var, paddle.Tensor | None] = {}  # The real tensor of each input, or None.
        # Each tensor's `TensorHandle`. The traced code can use the tensor while that is alive.
        self.handles = weakref.WeakValueDictionary[Var, Any]()
        self.positions: dict[Node, int] = {}
        self.producers: dict[Var, Node] = {}
        self.snapshots: dict[Var, Snapshot] = {}  # Oldest first.
        self.snapshot_bytes = 0
        self.readers: dict[Var, set[Node]] = {}  # Of each tensor, those that no dry run has run.

    def add(self, node: Node) -> None:
        self.positions[node] = len(self.nodes) - 1
        for result in filter(None, node.outputs):
            self.producers[result] = node
        for var in node.inputs:
            self.readers.setdefault(var, set()).add(node)

    def _may_be_read(self, var: Var) -> bool:
        return var in self.handles or bool(self.readers.get(var))

    def contents(self, var: Var) -> paddle.Tensor:
        return self._compute([var], with_history=False)[var]

    def operands(self, node: Node) -> dict[Var, paddle.Tensor]:
        """Compute the real operands of the node that is about to be added.

        They have autograd history only if that node is a backward pass.
        """
        data = self._compute(_read_by(node), tapes.is_gradients(node))
        if tapes.is_gradients(node):
            return data
        return {x: _detached(data[x], x) if x in data else _uninitialised(x) for x in node.inputs}

    def keep(self, var: Var, data: paddle.Tensor) -> None:
        """Cache `data` as a snapshot of the tensor's current contents, evicting older ones."""
        if not self._may_be_read(var) or not isinstance(data, paddle.Tensor):
            return
        self._drop(var)
        size = math.prod(data.shape) * data.element_size()
        self.snapshots[var] = Snapshot(_detached(data, var), len(self.alias_sets[var].writes), size)
        self.snapshot_bytes += size
        if self.snapshot_bytes > MAX_SNAPSHOT_BYTES:
            for unusable in [each for each in self.snapshots if not self._may_be_read(each)]:
                self._drop(unusable)
        while len(self.snapshots) > MAX_SNAPSHOTS and self.snapshot_bytes > MAX_SNAPSHOT_BYTES:
            self._drop(next(iter(self.snapshots)))

    def _drop(self, var: Var) -> None:
        if snapshot := self.snapshots.pop(var, None):
            self.snapshot_bytes -= snapshot.size

    def _is_final(self, var: Var, position: int) -> bool:
        """Whether no node at or after `position` writes the tensor's memory."""
        writes = self.alias_sets[var].writes
        return not writes or self.positions[writes[-1]] < position

    def _has_snapshot(self, var: Var, position: int, with_history: bool) -> bool:
        """Whether a snapshot of the tensor holds what the node at `position` would read."""
        if var not in self.snapshots or (with_history and not var.meta.stop_gradient):
            return False
        is_current = self.snapshots[var].writes == len(self.alias_sets[var].writes)
        return is_current and self._is_final(var, position)

    def _backward_slice(self, wanted: Collection[Var], with_history: bool) -> list[Node]:
        """The nodes that must run to compute the `wanted` tensors, in program order."""
        found: set[Node] = set()
        reads = [(var, len(self.nodes)) for var in wanted]
        while reads:
            var, position = reads.pop()
            if self._has_snapshot(var, position, with_history):
                continue
            for node in (self.producers.get(var), *self.alias_sets[var].writes):
                if node and node not in found and self.positions[node] < position:
                    found.add(node)
                    reads += [(operand, self.positions[node]) for operand in _read_by(node)]
        return sorted(found, key=self.positions.__getitem__)

    def _compute(self, wanted: Collection[Var], with_history: bool) -> dict[Var, paddle.Tensor]:
        nodes = self._backward_slice(wanted, with_history)
        if not with_history and any(map(tapes.is_gradients, nodes)):
            return self._compute(wanted, with_history=True)
        for node in nodes:
            for var in node.inputs:
                self.readers[var].discard(node)
        # Snapshots may be dropped on the way, so those that are needed are taken first.
        readers = [(self.positions[node], _read_by(node)) for node in nodes]
        readers.append((len(self.nodes), list(wanted)))
        taken = {
            position: {
                var: self.snapshots[var].data
                for var in operands
                if self._has_snapshot(var, position, with_history)
            }
            for position, operands in readers
        }
        last_reads = {var: position for position, operands in readers for var in operands}
        live: dict[Var, paddle.Tensor] = {}

        stale = self._overwritten_inputs()

        def read(position: int, operands: Collection[Var]) -> dict[Var, paddle.Tensor]:
            data = {var: _detached(tensor, var) for var, tensor in taken.pop(position).items()}
            for var in set(operands).difference(data):
                if var in stale:
                    raise NoData
                if var not in live:
                    live[var] = self._writable(var, self._input(var))
                data[var] = live.pop(var) if last_reads[var] == position else live[var]
            return data

        for node, (position, operands) in zip(nodes, readers):
            results = self._run(node, read(position, operands), with_history)
            for var, tensor in results.items():
                if self._is_final(var, position + 1):
                    self.keep(var, tensor)
                if var in last_reads:
                    live[var] = self._writable(var, tensor)
            results = tensor = None  # type: ignore[assignment]
        return read(*readers[-1])

    def _overwritten_inputs(self) -> set[Var]:
        """The inputs whose storage a node has written through another, aliasing input.

        A dry run writes to copies, so it would miss such a write.
        """
        if not any(self.alias_sets[var].is_written for var in self.inputs):
            return set()
        sharers: dict[int, list[Var]] = {}
        for var, data in self.inputs.items():
            if isinstance(data, paddle.Tensor) and data.is_dense() and is_initialized(data):
                sharers.setdefault(data.data_ptr() - byte_offset(data), []).append(var)
        stale: set[Var] = set()
        for group in sharers.values():
            written = [var for var in group if self.alias_sets[var].is_written]
            stale.update(var for var in group if written not in ([], [var]))
        return stale

    def _input(self, var: Var) -> paddle.Tensor:
        if (data := self.inputs[var]) is None:
            raise NoData
        if var.meta.dtype == "float32" and data.dtype != paddle.float32:  # See half_weights.py.
            data = paddle.cast(paddle.Tensor.detach(data), "float32")
        # A parallel plan is traced at the sizes of a micro-batch, or of all shards together.
        if (shape := [*map(sizes.hint, var.meta.shape)]) != list(data.shape):
            repeats = [-(-wanted // own) for wanted, own in zip(shape, data.shape)]
            data = paddle.tile(paddle.Tensor.detach(data), repeats)[*map(slice, shape)]
        return _detached(data, var)

    def _writable(self, var: Var, tensor: paddle.Tensor) -> paddle.Tensor:
        """Copy a tensor if some node writes its memory, so that the original stays intact."""
        if not (self.alias_sets[var].base is var and self.alias_sets[var].is_written):
            return tensor
        with paddle.enable_grad():  # A leaf could not be written in place.
            return tensor.clone()

    def _run(
        self, node: Node, data: dict[Var, paddle.Tensor], with_history: bool
    ) -> dict[Var, paddle.Tensor]:
        data.update((var, _uninitialised(var)) for var in node.inputs if var not in data)
        # An op that returns its argument may replace that tensor's memory, and a call that matches
        # no schema may write any operand.
        if node.op.returns_argument or (node.params is None and not node.views):
            eager_probe.copy_operands(data, list(data))
        with _own_stream(node, self.positions[node] + 1) as seeded:
            results = eager_probe.call(seeded, data, node.grad_enabled and with_history)
        return {var: tensor for var, tensor in zip(node.outputs, leaves(results)) if var}


def _read_by(node: Node) -> list[Var]:
    """The operands whose elements a node reads, as opposed to only their shape."""
    inputs = node.inputs
    return inputs[1:] if node.op.reads_shape_only and None not in inputs[0].meta.shape else inputs


def _uninitialised(var: Var) -> paddle.Tensor:
    """An uninitialised tensor with the shape and dtype of `var`, for ops that read no elements."""
    shape = [*map(sizes.hint, var.meta.shape)]
    tensor = paddle.empty(shape, var.meta.dtype, device=var.meta.device)
    tensor.stop_gradient = var.meta.stop_gradient
    return tensor


def _detached(tensor: paddle.Tensor, var: Var) -> paddle.Tensor:
    """An alias of a tensor with no hooks or autograd history, and the `stop_gradient` of `var`."""
    result = paddle.Tensor.detach(tensor)
    result.stop_gradient = var.meta.stop_gradient
    return result


@contextlib.contextmanager
def _own_stream(node: Node, seed: int) -> Iterator[Node]:
    """Yield a form of the node that can run without advancing the user's random generator."""
    params = node.params or {}
    if not node.random:
        yield node
    elif "seed" in params and len(node.args) == len(params):  # The op takes its own seed.
        fixed = {"seed": seed, "fix_seed": True}
        yield replace(node, args=tuple(map(fixed.get, params, node.args)))
    # All threads share the generator, so no other may see it switched.
    elif threading.active_count() > 1 or any(x and x.meta.device != "cpu" for x in node.outputs):
        raise NoData
    else:
        with generator.private_stream(seed):
            yield node
