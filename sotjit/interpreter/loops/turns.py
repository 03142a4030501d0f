"""Traces one turn of a loop with a symbolic index, and replaces its nodes by a `loop` node.

The proof that this turn stands for all is an induction. Before the turn, whatever changed in the
previous one is generalised:

    a tensor             loses its known contents
    an int               becomes linear in the index
    a float              becomes a symbol, which the turn must add to or scale by a fixed number
    a new number         becomes opaque, so the turn may replace it but not read it
    a list that grew     hides all but its newest item

After the turn, the state must be the same again, with the next index and with other tensors of the
same types in the same places. Those tensors are the carried ones. The turn must have had no side
effect, and each assumption about the index must hold over its whole range. Otherwise `Unroll` is
raised.

While the turn is open, the index counts as a data size: it has no value when guards run.
"""

from __future__ import annotations

from collections.abc import Hashable
from collections.abc import Sequence as Listed
from typing import Any, Protocol

import paddle

from sotjit.backends import eager
from sotjit.cpython.liveness import is_live
from sotjit.directives import graph_breaks
from sotjit.graph import loops, sizes, tapes
from sotjit.graph.ir import Marks, Node, Var, map_leaves
from sotjit.graph.loops import Body, Loop, Sweep
from sotjit.graph.sizes import Number, Size, Sym
from sotjit.interpreter.frame import Frame
from sotjit.interpreter.loops.snapshots import Path, Snapshot, snapshot
from sotjit.interpreter.memo.call_keys import has_attributes
from sotjit.interpreter.try_blocks import BlockExit, TryRegions
from sotjit.paddle_compat import tensors
from sotjit.semantics.paddle.op_recorder import Recorder, as_breaks
from sotjit.semantics.paddle.stand_ins import hide_identity, require_private
from sotjit.semantics.paddle.symbolic_list_rules import move_axis, reversed_rows
from sotjit.semantics.python.counted_iterators import CountedIterator
from sotjit.values.base import NONE, Constant, Opaque, Value
from sotjit.values.containers import Sequence
from sotjit.values.symbolic_lists import Rows, SymbolicList, Unroll
from sotjit.values.tensors import Tensor


class Tracing(Protocol):
    """The parts of the interpreter that a turn watches."""

    recorder: Recorder
    frames: list[Frame]
    handled: Value
    block_exits: list[BlockExit]
    try_regions: TryRegions


def entries_of(value: object) -> list[Any] | None:
    """The entries of a virtual list, or None for any other value."""
    if not isinstance(value, Sequence) or value.cls is not list or value.source:
        return None
    return value.entries if isinstance(value, SymbolicList) else value.known


class Earlier:
    """The state at the start of the last peeled turn, which shows what a turn changes."""

    def __init__(self, state: Snapshot) -> None:
        self.values = {path: place.value for path, place in state.items()}
        self.lists = {
            x: [*found] for x in self.values.values() if (found := entries_of(x)) is not None
        }

    def growing_end(self, path: Path, value: object) -> int | None:
        """The end, 0 or -1, at which a list has gained one tensor. None if it has not."""
        if not (entries := entries_of(value)):
            return None
        old = self.lists.get(value, [])
        is_replaced = value not in self.lists and entries_of(self.values.get(path)) is not None
        end = 0 if old and entries[0] is not old[0] else -1
        has_grown = len(entries) == len(old) + 1 and isinstance(entries[end], Tensor)
        return end if has_grown and not is_replaced else None


def _toward(end: int, entries: list[Any]) -> list[Any]:
    """A list's entries in the order in which they were added at `end`, or the reverse of that."""
    return entries if end else entries[::-1]


class Turn:
    """A turn that stands for `count` turns. Making it opens it, at the head of the loop."""

    def __init__(
        self,
        interpreter: Tracing,
        iterators: Listed[CountedIterator],
        index: Sym,
        count: Size,
        earlier: Earlier,
    ) -> None:
        self.interpreter, self.recorder = interpreter, interpreter.recorder
        self.t, self.heap = self.recorder.t, self.recorder.heap
        self.iterators, self.index, self.count = iterators, index, count
        self.sites = [each.site for each in iterators]
        self.origin, self.peeled = self.t.origin(), iterators[0].taken
        self.heap.forbid_summaries()
        self._define(index)
        self.heap.builder.open_loops += 1
        for iterator in iterators:
            iterator.taken += index
        self.lists: dict[SymbolicList, list[Value | Rows]] = {}  # With their entries so far.
        self.ends: dict[SymbolicList, int] = {}
        self.counters: dict[Path, Size] = {}  # With the value that each must have next.
        self.floats: dict[Path, tuple[Sym, Number]] = {}  # With the value that each has now.
        self.hidden: dict[Value, Constant] = {}  # By the opaque value that took its place.
        self._generalise(earlier)
        self.before, self.locals = self._state(), [*interpreter.frames[-1].locals]
        self.first_node, self.first_check = len(self.recorder.nodes), len(self.heap.shapes.checks)
        self.effects = self._effects()

    def _define(self, symbol: Sym) -> Sym:
        self.heap.shapes.data_sizes[symbol] = len(self.heap.shapes.data_sizes)
        return symbol

    def _require(self, condition: object, may_settle: bool = False) -> None:
        if not condition:
            raise Unroll(self.sites, may_settle)

    def _state(self) -> Snapshot:
        return snapshot(self.heap, self.interpreter.frames, self.ends)

    def _effects(self) -> Hashable:
        """Counts of all that a turn could leave behind, other than nodes and guards."""
        heap, history, interpreter = self.heap, self.recorder.history, self.interpreter
        logs = (
            *(heap.journal, heap.arrays, heap.shapes.data_sizes, *heap.items.values()),
            *(history.leaves, history.pylayer_calls, history.reruns, history.joint_results),
            *(interpreter.block_exits, interpreter.try_regions.with_ops),
        )
        return *map(len, logs), self.recorder.grad_enabled, interpreter.handled

    def _generalise(self, earlier: Earlier) -> None:
        for path, (value, _, _) in self._state().items():
            if (end := earlier.growing_end(path, value)) is not None and value not in self.lists:
                items = SymbolicList.convert(value, self.sites)
                self.lists[items], self.ends[items] = items.entries, end
                hidden = Rows(None, items.length - 1 + self.index)
                items.entries = _toward(end, [hidden, items.entries[end]])
        values = {id(x) for x in earlier.values.values()}
        for path, (value, _, replace) in self._state().items():
            old = earlier.values.get(path)
            if isinstance(value, Tensor) and not value.source and id(value) not in values:
                value.handle.constant = None
            elif not isinstance(value, Constant) or _is_same(old, value):
                continue
            elif isinstance(old, Constant) and old.cls is value.cls is int:
                step = value.number() - old.number()
                replace(self.heap.number(now := value.number() + self.index * step))
                self.counters[path] = now + step
            elif isinstance(old, Constant) and old.cls is value.cls is float:
                symbol = self._define(sizes.symbol(f"{self.index}_{len(self.floats)}", value.real))
                self.floats[path] = symbol, value.number()
                replace(self.heap.number(symbol))
            elif value.cls in (int, float) and _is_variable(path):
                replace(opaque := Opaque(value.cls, self.origin, graph_breaks.UNSUPPORTED))
                self.hidden[opaque] = value

    def close(self) -> Loop:
        """Check the induction at the head of the loop, and leave the state after all the turns."""
        builder, shapes = self.heap.builder, self.heap.shapes
        self._require(self._effects() == self.effects, may_settle=True)
        for iterator in self.iterators:
            self._require(iterator.taken == self.peeled + self.index + 1)
            iterator.taken -= 1
        self._prove_checks()
        nodes, stores = self._take_nodes()
        for items, end in self.ends.items():
            hidden, *last = _toward(end, items.entries)
            is_appended = len(last) == 2 and isinstance(hidden, Rows) and not hidden.tensor
            self._require(is_appended and last[0] is self.lists[items][end], may_settle=True)
        after = self._state()
        carried = self._carried(after)
        self._solve_floats(after)
        appended = [items.entries[end] for items, end in self.ends.items()]
        stacked = [*(self._var(x) for x in appended), *(value for _, _, value in stores)]
        body = Body(nodes, self.index, {x.var: y.var for x, y in carried.items()}, stacked)
        for var in body.results:
            is_fixed = all(
                n is not None and loops.slope(n, self.index) == 0 for n in var.meta.shape
            )
            self._require(is_fixed and (var.meta.stop_gradient or self.recorder.grad_enabled))
        self._require(nodes and body.results)
        self._require({*body.invariants}.isdisjoint(stacked[: len(appended)]))
        del shapes.data_sizes[self.index]
        builder.open_loops -= 1
        loop, results = self._add_loop(body)
        self._advance(after, dict(zip(carried.values(), results)))
        rows = iter(results[len(carried) :])
        for (items, end), tensor in zip(self.ends.items(), rows):
            added = Rows(tensor if end else reversed_rows(self.t, tensor), self.count)
            items.entries = _toward(end, [*_toward(end, self.lists[items]), added])
        for (target, sweep, _), tensor in zip(stores, rows):
            tensor = reversed_rows(self.t, tensor) if sweep.is_reversed else tensor
            value = move_axis(self.t, tensor, 0, sweep.axis)
            self.recorder.run(tensors.set_item, target, sweep.keys, value)
        return loop

    def _var(self, value: object) -> Var:
        self._require(isinstance(value, Tensor) and not value.is_gradient, may_settle=True)
        assert isinstance(value, Tensor)
        return value.var

    def _prove_checks(self) -> None:
        """Replace each assumption about the index by the same about the first and last turns."""
        shapes, index = self.heap.shapes, self.index
        checks = shapes.checks[self.first_check :]
        shapes.checks[self.first_check :] = [x for x in checks if index not in sizes.symbols_in(x)]
        self._require(index not in shapes.equalities, may_settle=True)
        floats = {symbol for symbol, _ in self.floats.values()}
        self._require(all(floats.isdisjoint(sizes.symbols_in(x)) for x in checks))
        for check in (x for x in checks if index in sizes.symbols_in(x)):
            self._require(check.op in sizes.COMPARISONS and check.op != "eq", may_settle=True)
            difference = check.args[0] - check.args[1]
            self._require(loops.slope(difference, index) is not None)
            op = check.op if check.op != "ne" else "lt" if sizes.hint(difference) < 0 else "gt"
            for end in (0, self.count - 1):
                holds = shapes.holds(op, sizes.substitute(difference, {index: end}), 0)
                self._require(holds, may_settle=True)

    def _take_nodes(self) -> tuple[list[Node], list[tuple[Tensor, Sweep, Var]]]:
        """Take the turn's nodes out of the graph.

        A store such as `out[:, i] = h` is returned apart, to be made for all turns at once.
        """
        alias_sets, nodes = self.heap.builder.alias_sets, self.recorder.nodes[self.first_node :]
        made = {var for node in nodes for var in node.outputs}
        writers = [x for x in nodes if any(alias_sets[var].base not in made for var in x.writes)]
        for node in nodes:
            is_plain = node.op.has_results and not (node.op.sparse_gradient or node.defines)
            self._require(is_plain and node.marks == Marks() and not tapes.is_gradients(node))
            self._require(all(None not in var.meta.shape for var in filter(None, node.outputs)))
        stores = [self._store(node, nodes) for node in writers]
        self.recorder.take_nodes(self.first_node)
        for node, (target, _, _) in zip(writers, stores):
            target.handle.var = node.writes[0]
        return [node for node in nodes if node not in writers], stores

    def _store(self, node: Node, nodes: Listed[Node]) -> tuple[Tensor, Sweep, Var]:
        alias_sets, value = self.heap.builder.alias_sets, (node.params or {}).get("value")
        sweep, memory = loops.sweep_of(node, self.index, self.count), alias_sets[node.writes[0]]
        held = (x.value for x in self.before.values() if isinstance(x.value, Tensor))
        target = next((x for x in held if not x.source and x.var is node.outputs[0]), None)
        self._require(node.name == "setitem" and sweep and target and isinstance(value, Var))
        assert sweep and target and isinstance(value, Var)
        readers = [x for x in nodes for var in x.inputs if alias_sets[var] is memory]
        is_alone = readers == [node] and not memory.views and not alias_sets[value].writes
        self._require(is_alone and memory.base not in self.heap.inputs)
        dropped = sum(not isinstance(key, slice) for key in sweep.keys) + 1
        self._require(len(value.meta.shape) == len(target.shape) - dropped)
        self._require(node.grad_enabled == self.recorder.grad_enabled)
        self._require(node.writes[0].meta == target.var.meta, may_settle=True)
        return target, sweep, value

    def _carried(self, after: Snapshot) -> dict[Tensor, Tensor]:
        """Check that the state is as before the turn, and pair the tensors that were replaced."""
        self._require(after.keys() == self.before.keys(), may_settle=True)
        carried, shapes = {}, self.heap.shapes
        for path, (old, form, _) in self.before.items():
            new = after[path].value
            is_alike = form == after[path].form
            if path in self.counters:
                expected = shapes.simplify(self.counters[path])
                is_alike &= (
                    isinstance(new, Constant) and new.cls is int and new.number() == expected
                )
            elif path in self.floats:
                is_alike &= isinstance(new, Constant) and new.cls is float
            elif isinstance(old, Opaque) and old in self.hidden:
                is_alike &= new is old or (isinstance(new, Constant) and new.cls is old.cls)
            elif form == "value":
                is_alike &= _is_same(old, new)
            elif is_alike and isinstance(old, Tensor) and new is not old:
                is_alike = _is_replaceable(old) and _is_replaceable(new)
                is_alike &= old.shape == new.shape and old.var.meta[1:] == new.var.meta[1:]
                is_alike &= not old.constant
                carried[old] = new
            self._require(is_alike, may_settle=True)
        return carried

    def _solve_floats(self, after: Snapshot) -> None:
        """Give each float that the turn has changed a formula in the index."""
        shapes = self.heap.shapes
        own = {self.index, *(symbol for symbol, _ in self.floats.values())}
        for path, (symbol, start) in self.floats.items():
            new = after[path].value.sym
            self._require(new and new.op in ("add", "sub", "mul"), may_settle=True)
            left, step = new.args if new.args[0] == symbol or new.op == "sub" else new.args[::-1]
            self._require(left == symbol and own.isdisjoint(sizes.symbols_in(step)))
            step = sizes.apply("mul", step, -1.0) if new.op == "sub" else step
            repeat = "repeat_mul" if new.op == "mul" else "repeat_add"
            shapes.equalities[symbol] = sizes.apply(repeat, start, step, self.index)
            del shapes.data_sizes[symbol]

    def _add_loop(self, body: Body) -> tuple[Loop, list[Tensor]]:
        builder = self.heap.builder
        simplify = self.heap.shapes.simplify
        for each in body.nodes:
            each.args, each.kwargs, each.params = map_leaves(
                simplify, (each.args, each.kwargs, each.params)
            )
        for var in (*body.inputs, *(x for each in body.nodes for x in each.outputs if x)):
            var.meta = var.meta._replace(shape=tuple(map(simplify, var.meta.shape)))
        operands, body = body.inputs, body.with_own_inputs()
        loop = Loop(body, eager.compile_graph(body.graph()).run)
        with as_breaks("a loop"):
            handles = builder.loop(loop, operands, self.count)
        node, results = self.recorder.nodes[-1], [Tensor.result(self.heap, x) for x in handles]
        self.recorder.effects.note(node, {})
        self.recorder.effects.begin_at(self.origin)
        self.recorder.history.note(node, results)
        dense = {var for each in body.nodes if not each.views for var in each.outputs}
        for result, var in zip(results, body.results):
            hide_identity(self.t, result, self.sites)
            require_private(self.t, result, self.sites, has_strides=var in dense)

        def require_unwritten(outputs: list[Var]) -> None:
            """A result may be a view of an operand, and a backward pass may read any operand."""
            nodes = self.recorder.nodes
            later = nodes[nodes.index(node) :] if node in nodes else []
            operands = {builder.alias_sets[var] for var in node.inputs}
            writers = (x for x in later if x.op.has_results or not self._is_after_uses(x, node))
            self._require(
                all(builder.alias_sets[x] not in operands for y in writers for x in y.writes)
            )

        self.recorder.history.checks.append(require_unwritten)
        return loop, results

    def _is_after_uses(self, writer: Node, loop: Node) -> bool:
        """Whether a node comes after all readers of a loop's results, as an optimizer's does."""
        if not writer.writes:
            return True
        history, at = self.recorder.history, self.heap.builder.dry_run.positions[writer]
        sets = [self.heap.builder.alias_sets[var] for var in loop.outputs if var]
        return all(history.last_uses.get(var, 0) < at for each in sets for var in each.tensors)

    def _advance(self, after: Snapshot, results: dict[Tensor, Tensor]) -> None:
        """Turn the state after this turn into the state after the last that it stands for."""
        last = {self.index: self.count - 1}
        for value, _, replace in after.values():
            if isinstance(value, Tensor) and value in results:
                replace(results[value])
            elif isinstance(value, Opaque) and value in self.hidden:
                replace(self.hidden[value])
            elif isinstance(value, Constant):
                if self.index in sizes.symbols_in(number := self.heap.shapes.simplify(value.sym)):
                    replace(self.heap.number(sizes.substitute(number, last)))
        for iterator in self.iterators:
            iterator.taken = self.peeled + self.count
        frame = self.interpreter.frames[-1]
        for slot, (old, new) in enumerate(zip(self.locals, frame.locals)):
            if new is not old and not is_live(frame.listing, frame.index + 1, slot):
                frame.locals[slot] = NONE


def _is_variable(path: Path) -> bool:
    """Whether a path leads to a local variable or the contents of a cell."""
    return len(path) == 2 and path[0] == "local" or path[-1] == "cell_contents"


def _is_replaceable(tensor: Tensor) -> bool:
    has_state = tensor.source or tensor.fields or has_attributes(tensor) or tensor.gradient
    is_leaf = not (tensor.var.meta.stop_gradient or tensor.has_history)
    return not (has_state or tensor.is_gradient or is_leaf)


def _is_same(old: object, new: object) -> bool:
    """Whether two leaves of the state are one external object, or equal constants."""
    if not (isinstance(old, Value) and isinstance(new, Value)):
        return False
    old, new = old.if_forced(), new.if_forced()
    if old is new:
        return True
    if type(old) is not Constant or type(new) is not Constant or old.cls is not new.cls:
        return False
    if old.sym is not None or new.sym is not None:
        return old.sym == new.sym
    is_equal = old.real is new.real or (old.cls in _BY_TEXT and repr(old.real) == repr(new.real))
    return is_equal and not (old.pending or new.pending)


_BY_TEXT = (int, float, str, range, paddle.dtype)
