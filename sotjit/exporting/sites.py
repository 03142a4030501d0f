"""An export's fragments: finds the one for an abstract state, or compiles it for all targets."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sotjit import config
from sotjit.backends.native.target import Target
from sotjit.exporting import native_calls
from sotjit.exporting.probes import Abstract
from sotjit.exporting.sources import Source, Traced, Untraceable
from sotjit.graph import sizes
from sotjit.paddle_compat import versions
from sotjit.saved.fragment_calls import FragmentCalls
from sotjit.saved.fragments import MOST_NUMBERS, ProgramFragment, ProgramSite
from sotjit.saved.program import If, Move, Ops, Plain, Slot, Statement, While, statements
from sotjit.saved.tracing import symbol_name
from sotjit.saved.translation import fragment_of

State: TypeAlias = dict[Slot, Any]  # Each value is an `Abstract`, or a tuple of them.
Key: TypeAlias = Any  # As `ProgramSite.describe` gives it.

# For one site. A fragment that pins a size serves few calls, so many such cannot be enough.
_MOST_FRAGMENTS, _MOST_PINNED, _MOST_FAILURES = 16, 6, 48
_LOG = config.logger("recompiles")


class Step(NamedTuple):
    """What a fragment does to a state. An unknown size of a result is None."""

    length: int
    kept: State
    results: State


class Failure(NamedTuple):
    """Why a site has no fragment for the values that fit `key` and `guard`."""

    key: Key
    guard: ProgramFragment
    error: Untraceable


class Sites:
    """All sites of a source that exploration has reached."""

    def __init__(self, source: Source, targets: Mapping[str, Target], examples: int) -> None:
        """Each of so many `examples` may need a fragment of its own, beyond the usual limits."""
        self.source, self.targets, self.examples = source, targets, examples
        self.options = source.options  # For the next fragments.
        self.sites: dict[tuple[Ops, int], ProgramSite] = {}
        # For each target, the native form of each of the sites' fragments.
        self.calls: dict[str, dict[ProgramFragment, FragmentCalls]] = {x: {} for x in targets}
        self.failures = collections.defaultdict[tuple[Ops, int], list[Failure]](list)
        self.passed: set[Ops] = set()  # The runs of ops that some state has got through.
        self.met: list[Untraceable] = []  # What states have run into, until the caller clears it.
        self.overflows: list[str] = []  # Likewise, why each full site needs so many fragments.
        self._traces: dict[ProgramFragment, Traced] = {}

    @property
    def count(self) -> int:
        """How many fragments there are."""
        return len(self._traces)

    @functools.cached_property
    def weights(self) -> State:
        """The weights whose elements may decide a size, or that are moved into other slots."""
        program, state = self.source.program, {}
        others = {slot for x in statements(program.body) for slot in _read_outside_ops(x)}
        for slot in (others | program.sizing).intersection(program.weights.values()):
            x = self.source.weights[slot.number]
            contents = tuple(x.numpy().ravel().tolist()) if x.size <= MOST_NUMBERS else None
            state[slot] = Abstract(versions.name_of(x.dtype), tuple(x.shape), contents)
        return state

    def advance(self, ops: Ops, at: int, state: State) -> Step | None:
        """Run the fragment that fits the state, or return None if there can be none."""
        if (ops, at) not in self.sites:
            is_dynamic = self.source.options.dynamic is not False
            self.sites[ops, at] = ProgramSite(ops.calls[at:], self.source.program, is_dynamic)
        site = self.sites[ops, at]
        if not all(slot in state for slot, *_ in site.operands):  # This path has left one unset.
            return None
        for key in site.fragments:
            if (numbers := _match(key, state)) is not None and (found := site.find(key, numbers)):
                return self._step(found, numbers, state)
        for key, guard, error in self.failures[ops, at]:
            if (numbers := _match(key, state)) is not None and guard.fits(numbers):
                self.met.append(error)
                return None
        return self._add(ops, at, state) if len(self.failures[ops, at]) < _MOST_FAILURES else None

    def _add(self, ops: Ops, at: int, state: State) -> Step | None:
        site, values = self.sites[ops, at], [*self.source.weights]
        for slot, *_ in site.operands:
            values[slot.number] = state[slot].stand_in()
        key: Key
        key, numbers = site.describe(values)
        try:
            traced = self.source.trace(ops, site, [operand for _, operand in key], values)
            self._require_room(site, traced)
            request = native_calls.Request(self.source, self.options, site, numbers)
            calls = {name: request.compile(traced, x) for name, x in self.targets.items()}
        except Untraceable as error:
            _LOG.info("an export has no fragment for the sizes %s, as %s", numbers, error)
            # A size of 1 may broadcast, which a failed op has not always considered.
            ones = (f"({symbol_name(k)} == 1) == {n == 1}" for k, n in enumerate(numbers))
            (guard := ProgramFragment(0, " and ".join([error.conditions, *ones]))).link(numbers)
            self.failures[ops, at].append(Failure(key, guard, error))
            self.met.append(error)
            return None
        _LOG.info("an export has a new fragment for the sizes %s", numbers)
        fragment = fragment_of(traced.plain, site, None)
        # A trace that updates in place may assume more than the plain one.
        fragment.conditions = " and ".join(
            dict.fromkeys(x.fragment.conditions for x in calls.values())
        )
        fragment.link(numbers)
        site.fragments.setdefault(key, []).append(fragment)
        self._traces[fragment] = traced
        for name in calls:
            self.calls[name][fragment] = calls[name]
        return self._step(fragment, numbers, state)

    def _require_room(self, site: ProgramSite, traced: Traced) -> None:
        known = (self._traces[x] for each in site.fragments.values() for x in each)
        pinned = sum(bool(x.pinned_by) for x in known) if traced.pinned_by else 0
        if max(site.count - _MOST_FRAGMENTS, pinned - _MOST_PINNED) >= self.examples:
            reason = f"{traced.pinned_by or self.source.name} needs other code for each size"
            self.overflows.append(reason)
            raise Untraceable(reason, traced.plain.conditions, False)

    def _step(self, fragment: ProgramFragment, numbers: Sequence[int], state: State) -> Step:
        symbols = {sizes.symbol(symbol_name(k), n): n for k, n in enumerate(numbers)}
        trace, contents, *_ = self._traces[fragment]
        results = {
            slot: Abstract(
                var.meta.dtype,
                tuple([sizes.substitute(n, symbols) for n in var.meta.shape]),
                contents[slot](symbols) if slot in contents else None,
            )
            for slot, var in zip(trace.outputs, trace.graph.outputs)
        }
        kept = {slot: x for slot, x in state.items() if slot.number not in fragment.released}
        return Step(fragment.length, kept, results)


def _read_outside_ops(statement: Statement) -> Sequence[Slot]:
    match statement:
        case Move(_, sources):
            return sources
        case Plain(call):
            return call.reads
        case If(condition) | While(condition):
            return [condition]
    return ()


def _match(key: Key, state: State) -> list[int] | None:
    """The values of a key's symbols if the state fits it, as the machine's patterns decide that."""
    numbers = []
    for dtype, (slot, shape, contents) in key:
        x = state[slot]
        if x.dtype != versions.name_of(dtype) or len(x.shape) != len(shape):
            return None
        for least, pattern, real in (1, shape, x.shape), (0, contents or (), x.contents or ()):
            if any(n < least if own is None else n != own for own, n in zip(pattern, real)):
                return None
            numbers += [n for own, n in zip(pattern, real) if own is None]
    return numbers
