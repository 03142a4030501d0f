"""Runs a saved model's program: its control flow in Python, and its ops as compiled fragments.

Each straight run of ops is compiled for the tensors that reach it. A fragment ends where a size
depends on data, and the next one takes that size as a symbol:

    a = conv2d(x, w)       | fragment 1, for x: float32[s0, 3, s1, s2]
    b = nonzero(a)         |
    c = gather(a, b)       | fragment 2, which also has a symbol for the rows of b
    while more:            | Python, which reads `more.item()`
        c, more = ...      | fragment 3, reused in each iteration

A site is a position in a run where a fragment starts. On a cache miss there, the engine tries the
disk cache and then asks the compile service. After its first turns, a loop goes on as one native
call (hot_loops.py).
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from sotjit import config
from sotjit.backends import quantizable
from sotjit.backends.native import cache, target_for
from sotjit.backends.native.runtime import threads
from sotjit.config import Options
from sotjit.diagnostics import events
from sotjit.diagnostics.events import FragmentInfo
from sotjit.directives import graph_breaks
from sotjit.host import locks
from sotjit.runtime import compile_service
from sotjit.saved import donation, fragment_cache, quantized_weights
from sotjit.saved.fragments import ProgramFragment, ProgramSite, run_eagerly
from sotjit.saved.hot_loops import HotLoop
from sotjit.saved.program import Block, If, Move, Ops, Plain, Program, Slot, While, statements
from sotjit.saved.translation import ProgramRequest, is_code_denied
from sotjit.semantics.paddle.framework_rules import checks_for_nan

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def reset() -> None:
    """Drop the fragments of all models."""
    for engine in list(_engines):
        engine.drop_fragments()


def _tables_among(weights: Mapping[str, Any], program: Program) -> list[str]:
    """The names of the weights that are tables, such as masks, and must not be quantized."""
    exported = set[Slot]()  # An export's integers and scales would pass for tables.
    if quantized_weights.is_quantized(program):
        exported = quantized_weights.scales(program) | quantized_weights.may_be_int8(program)
        exported |= {
            x for k, x in program.weights.items() if quantized_weights.is_integral(weights[k])
        }
    return [
        name
        for name, slot in program.weights.items()
        if slot not in exported
        if quantizable.is_buffer(name, name not in program.untrained)
        or quantizable.holds_a_table(weights[name])
    ]


def _move(move: Move, values: list[Any]) -> None:
    moved = [values[slot.number] for slot in move.sources]
    for slot in move.dead:
        values[slot.number] = None
    for target, value in zip(move.targets, moved):
        values[target.number] = value


class Engine:
    """Runs one program on its weights, from any thread.

    It uses the disk cache if it is given the `digest` of the program's file.
    """

    def __init__(
        self,
        program: Program,
        weights: Mapping[str, Any],
        options: Options,
        name: str,
        digest: str | None = None,
    ) -> None:
        self.program, self.options, self.digest = program, options, digest
        self.tables = _tables_among(weights, program) if options.rounds_weights else []
        self.frozen = {slot for key, slot in program.weights.items() if key not in self.tables}
        self.name = name
        self.start: list[Any] = [None] * len(program.specs)
        for weight, slot in program.weights.items():
            self.start[slot.number] = weights[weight]
        # The frozen weights that a quantized export stores as floats, though they are whole.
        candidates = self.frozen if quantized_weights.is_quantized(program) else ()
        self.whole = frozenset(
            x for x in candidates if quantized_weights.is_integral(self.start[x.number])
        )
        self.disabled = config.switch("SOTJIT_DISABLE")
        self.statement_numbers = {each: k for k, each in enumerate(statements(program.body))}
        self.loops = [each for each in self.statement_numbers if isinstance(each, While)]
        self.in_loops = {each for loop in self.loops for each in statements(loop.body)}
        self.growing = donation.growing_slots(program)
        self.drop_fragments()
        _engines.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles again, or loads from the disk cache."""
        compiled = "sites", "overflow", "hot_loops"
        return {name: value for name, value in vars(self).items() if name not in compiled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.drop_fragments()
        _engines.add(self)

    def set_weight(self, number: int, tensor: Any) -> None:
        """Replace a weight. Fragments that take it for whole numbers go first, if it is not."""
        stale = {x for x in self.whole if x.number == number}
        if stale and not quantized_weights.is_integral(tensor):
            self.whole -= stale
            self.drop_fragments()
        self.start[number] = tensor

    def drop_fragments(self) -> None:
        with locks.COMPILE:
            # By the run of ops, and the position in it.
            self.sites: dict[tuple[Ops, int], ProgramSite] = {}
            # The eager fragments of the sites that can compile no more.
            self.overflow: dict[ProgramSite, ProgramFragment] = {}
            self.hot_loops = {
                each: HotLoop(each, self.program, self.sites, self.options) for each in self.loops
            }

    def forget(self) -> None:
        """Drop the fragments and stop using the disk cache, as a weight's shape or dtype has
        changed.
        """
        self.digest = None
        self.drop_fragments()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        values = self.start.copy()
        for slot, tensor in zip(self.program.inputs.values(), inputs):
            values[slot.number] = tensor
        if own := self.options.threads:
            threads.run_with(own, lambda: self._run_block(self.program.body, values))
        else:
            self._run_block(self.program.body, values)
        return [values[slot.number] for _, slot in self.program.outputs]

    def _run_block(self, block: Block, values: list[Any]) -> None:
        for statement in block:
            match statement:
                case Ops():
                    self._run_ops(statement, values)
                case Move():
                    _move(statement, values)
                case Plain(call):
                    result = call.target(*call.arguments(values))
                    if slot := call.results[0]:
                        values[slot.number] = result
                case If(condition, then, otherwise):
                    self._run_block(then if values[condition.number].item() else otherwise, values)
                case While():
                    self._run_loop(statement, values)

    def _run_loop(self, loop: While, values: list[Any]) -> None:
        hot = None if self._runs_eagerly() else self.hot_loops[loop]
        while values[loop.condition.number].item():
            if not (rest := hot and hot.run(values)):
                self._run_block(loop.body, values)
                continue
            if rest.ops:
                self._run_ops(rest.ops, values, rest.at)
            self._run_block(rest.block, values)

    def _runs_eagerly(self) -> bool:
        return self.disabled or checks_for_nan()

    def _run_ops(self, ops: Ops, values: list[Any], at: int = 0) -> None:
        if self._runs_eagerly():
            return run_eagerly(ops.calls[at:], values)
        while at < len(ops.calls):
            site = self.sites.get((ops, at)) or self._add_site(ops, at)
            key, numbers = site.describe(values)
            if fragment := site.find(key, numbers):
                events.COUNTS["cache_hits"] += 1
            else:
                fragment = self._add_fragment(site, ops, at, key, numbers, values)
            start = time.perf_counter()
            if fragment.code:
                fragment.run(values, numbers)
            else:
                run_eagerly(site.calls[: fragment.length], values)
            if (info := fragment.info) and info.watchers:
                info.count_call(time.perf_counter() - start)
            at += fragment.length

    def _add_site(self, ops: Ops, at: int) -> ProgramSite:
        site = ProgramSite(ops.calls[at:], self.program, self.options.dynamic is not False)
        return self.sites.setdefault((ops, at), site)

    def _add_fragment(
        self,
        site: ProgramSite,
        ops: Ops,
        at: int,
        key: Any,
        numbers: list[int],
        values: list[Any],
    ) -> ProgramFragment:
        with locks.COMPILE:
            if fragment := site.find(key, numbers):  # Another thread has made it meanwhile.
                return fragment
            if site in self.overflow:
                return self.overflow[site]
            info = FragmentInfo("the model", self.name, 0)
            operands = [operand for _, operand in key]
            growing = self.growing if ops in self.in_loops else None
            position = self.statement_numbers[ops], at
            request = ProgramRequest(
                info, self.options, site, operands, values, self.frozen, self.whole, growing
            )
            is_closed = is_code_denied(self.options) or request.is_full(graph_breaks.MAX_FRAGMENTS)
            # A fragment from other sizes might fit too, but could round in another way.
            entry = None if is_closed else self._entry_name(position, key, numbers)
            if not (entry and (fragment := fragment_cache.load(entry, info))):
                fragment = compile_service.serve(request)
                # After a fallback, another process should try again, and warn again.
                if entry and not info.fell_back:
                    fragment_cache.store(entry, fragment, info)
            assert fragment
            fragment.info = info
            threads.prepare(self.options.threads)
            fragment.link(numbers)
            if is_closed:
                self.overflow[site] = fragment
            else:
                site.fragments.setdefault(key, []).append(fragment)
            return fragment

    def _entry_name(self, *call: object) -> str | None:
        """The disk cache's key for the fragment of this site and these exact sizes, if it is
        cached.
        """
        if self.digest is None or not compile_service.is_storable(self.options):
            return None
        stored = ((self.start[x.number], x in self.whole) for x in self.program.weights.values())
        weights = self.tables, [(x.dtype.name, list(x.shape), whole) for x, whole in stored]
        return cache.key_of(self.digest, self.options, target_for(self.options), *weights, *call)
