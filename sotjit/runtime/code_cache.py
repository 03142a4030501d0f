"""The cache of fragments for Python code, organised by site.

A site is a point where compiled code can start: a call, or the instruction after a graph break.
It holds a fragment for each kind of state that has reached it. After two calls of

    def f(x):
        y = x * 2
        print(y)
        return y + 1

with a float32 and a float64 tensor, the cache holds

    the site of the call:    (y = x * 2 for float32, y = x * 2 for float64)
    the site after `print`:  (return y + 1 for float32, return y + 1 for float64)

The trampoline in _hook.c tries a site's `fragments` in turn, and calls `miss` if all their guards
fail. The frame hook finds a function's site in a scope's `found`, or else calls `discover`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from sotjit import config, errors
from sotjit.codegen.fragment import Fragment
from sotjit.codegen.interrupts import raising_in_first_block
from sotjit.codegen.resume import Positions, Resume, make_resume
from sotjit.config import Options
from sotjit.cpython.resume_functions import is_resume_function
from sotjit.diagnostics import events, recompile_reasons
from sotjit.diagnostics.events import FragmentInfo, Recompile, Run
from sotjit.directives import markers
from sotjit.directives.graph_breaks import BreakInfo, GraphBreakError, Resumption
from sotjit.guards.dynamic_shapes import ShapeProfile
from sotjit.host import locks
from sotjit.host.interrupts import is_signalled
from sotjit.interpreter.regions import RegionMemory
from sotjit.runtime import compile_service, gc_pause, replacements
from sotjit.runtime.frame_filter import may_meet_tensors
from sotjit.runtime.policy import FOUND_BY_HOOK, Policy, State
from sotjit.runtime.tracing import EntryPoint
from sotjit.runtime.translate import translate
from sotjit.semantics.paddle.eager_modes import ModeIsOn

_roots: weakref.WeakSet[Site] = weakref.WeakSet()
_scopes: weakref.WeakValueDictionary[Any, Scope] = weakref.WeakValueDictionary()
# These outlive their decorated callables, which a program may make anew for each call. A scope
# keeps its custom backend alive, so only the latest of those do.
_builtin_scopes: list[Scope] = []
_custom_scopes: collections.deque[Scope] = collections.deque(maxlen=8)


class Scope:
    """The sites of all code that is translated with the same options."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.found: dict[int, Site | None] = {}  # By the code's id. None: leave it to CPython.
        self.watchers: dict[int, weakref.ref[CodeType]] = {}  # Of the code in `found`.
        self.roots: dict[tuple[int, ...], tuple[Site, Any]] = {}
        # What resumes and the sites after a break hold. The collector cannot see who holds those,
        # so they would keep the scope and its custom backend for ever.
        self.borrowed: Scope = weakref.proxy(self) if callable(options.backend) else self

    @staticmethod
    def of(options: Options) -> Scope:
        key = tuple(id(value) if callable(value) else value for value in vars(options).values())
        if not (scope := _scopes.get(key)):
            scope = _scopes.setdefault(key, Scope(options))
            (_custom_scopes if callable(options.backend) else _builtin_scopes).append(scope)
        return scope

    def root(self, code: CodeType, owners: Sequence[object], policy: Policy) -> Site:
        """The site for calls of this code. Each set of `owners` has one, for as long as they live.

        If the same code is decorated twice, the site is shared and the later policy holds.
        """
        key = tuple(map(id, (code, *owners)))
        with locks.COMPILE:
            if key not in self.roots:
                forget = functools.partial(self._forget_root, key)
                site = Site(self, policy, code.co_qualname, code.co_filename, code.co_firstlineno)
                self.roots[key] = site, [weakref.ref(part, forget) for part in (code, *owners)]
                _roots.add(site)
            site = self.roots[key][0]
            if policy is not FOUND_BY_HOOK:
                site.policy = policy
            return site

    def _forget_root(
        self, key: tuple[int, ...], _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if (entry := self.roots.pop(key, None)) and not is_finalizing():
            entry[0].clear()

    def discover(self, code: CodeType) -> Site | None:
        """The site for a code object that the hook meets for the first time, or None to skip it."""
        is_replaced = replacements.replaces(code, self.options)
        skipped = is_resume_function(code) or (
            markers.is_library(code) and code not in markers.DISABLED and not is_replaced
        )
        self.found[id(code)] = site = None if skipped else self.root(code, (), FOUND_BY_HOOK)
        if site and is_replaced:
            site.fragments = replacements.fragment(self.borrowed), site.uncompiled(hooked=True)
        self.watchers[id(code)] = weakref.ref(code, functools.partial(self._forget_code, id(code)))
        return site

    def _forget_code(self, code_id: int, _: object) -> None:
        self.found.pop(code_id, None)
        self.watchers.pop(code_id, None)


class _CycleBreaker:
    """Empties the sites after a call's graph breaks when the call's own site is cleared or freed.

    Those sites refer to each other through code objects, where Python's collector cannot look.
    """

    def __init__(self, resume_sites: dict[Positions, Site]) -> None:
        self.resume_sites = resume_sites

    def __del__(self) -> None:
        for site in list(self.resume_sites.values()):
            site.fragments, site.translated, site.resumes = (), [], {}


class Site:
    """A point where compiled code can start, with the fragments that were translated from it."""

    # These two are shared by a call's site and all the sites after its breaks.
    history: ShapeProfile
    resume_sites: dict[Positions, Site]
    region_memory: RegionMemory | None = None

    def __init__(
        self,
        scope: Scope,
        policy: Policy,
        function: str,
        filename: str,
        lineno: int,
        root: Site | None = None,
        positions: Positions = (),
    ) -> None:
        self.scope, self.options, self.positions = scope, scope.options, positions
        self.policy, self.where = policy, (function, filename, lineno)
        self.clear()
        if root:
            self.history, self.resume_sites = root.history, root.resume_sites

    def clear(self) -> None:
        self.fragments: tuple[Run, ...] = ()
        self.translated: list[Fragment] = []
        self.resumes: dict[Any, Resume] = {}
        self.history, self.resume_sites = {}, {}
        self._breaker = _CycleBreaker(self.resume_sites)

    def resume_at(self, positions: Positions, hooked: bool, how: Resumption) -> Resume:
        """What CPython runs to continue the frames at `positions`. It is made once and cached."""
        key = positions, hooked, how
        if key not in self.resumes:
            self.resumes[key] = make_resume(
                positions, self._site_at, self.scope.borrowed if hooked else None, how
            )
        return self.resumes[key]

    def _site_at(self, positions: Positions) -> Site:
        if positions not in self.resume_sites:
            users = (
                p
                for p in reversed(positions)
                if not markers.is_library_file(p.listing.code.co_filename)
            )
            listing, instruction, _ = next(users, positions[-1])
            where = listing.code.co_qualname, listing.code.co_filename, listing.lineno(instruction)
            self.resume_sites[positions] = Site(
                self.scope.borrowed, self.policy, *where, self, positions
            )
        return self.resume_sites[positions]

    def miss(self, state: State, tried: tuple[Any, ...]) -> Any:
        """Handle a cache miss, where all `tried` fragments failed. Returns (resume, payload)."""
        is_declined = not (self.positions or self.policy.should_translate(state))
        if is_declined or config.switch("SOTJIT_DISABLE"):
            return self.resume_at(self.positions, False, Resumption.REST), state
        with locks.COMPILE:
            if adds := self.fragments is tried:  # Otherwise they have changed meanwhile.
                try:
                    self._add(state)
                except GraphBreakError as error:  # Our own frames would hide the user's line.
                    raise error.with_traceback(None) from None
            known = self.fragments
        fresh = [fragment for fragment in known if fragment not in tried]
        for fragment in fresh:
            if outcome := fragment(state):
                return outcome
        if threading.active_count() > 1 or not adds or not fresh:
            return self.miss(state, known) if fresh or not adds else self.uncompiled(False)(state)
        try:
            raise AssertionError(
                f"a new guard fails: {why_missed(self, state, self.translated[-1:])}"
            )
        except AssertionError as error:
            errors.report_internal(error, self.where[0])
        return self.uncompiled(hooked=False)(state)

    def interrupt(self, state: State, error: BaseException) -> Any:
        """The (resume, state) that raises an error inside this site's frames, as for Ctrl-C.

        It is None if the caller should raise the error as it is, as for sotjit's own errors.
        """
        if isinstance(error, GraphBreakError | errors.InternalError):
            return None
        if not self.positions:
            plain = self.resume_at((), False, Resumption.REST)
            resume = is_signalled(error) and raising_in_first_block(plain, state[0], error)
            return (resume, state) if resume else None
        return self.resume_at(self.positions, False, Resumption.RAISE), [*state, error]

    def uncompiled(self, hooked: bool) -> Run:
        """A fragment with no guards that leaves the rest of the frame to CPython."""
        resume = self.resume_at(self.positions, hooked, Resumption.REST)
        return lambda state: (resume, state)

    def _add(self, state: State) -> None:
        if self.policy.skips_frames_without_tensors and not (self.positions or self.translated):
            if (disabled := state[0] in markers.DISABLED) or not may_meet_tensors(*state):
                self.fragments = (self.uncompiled(hooked=not disabled),)
                return
        request = _SiteRequest(self, state)
        run, info = compile_service.serve(request), request.info
        run = events.timed(run, info, self._replace)
        if request.fragment and info.is_transient:
            run = self._once(run)
        elif request.fragment:
            self.translated.append(request.fragment)
        self.fragments = (*self.fragments, run)

    def _once(self, run: Run) -> Run:
        """Wrap a fragment so that it removes itself from the site when it first runs."""

        def once(state: State) -> Any:
            with locks.COMPILE:
                self.fragments = tuple(each for each in self.fragments if each is not once)
            return run(state)

        return once

    def _replace(self, old: Run, new: Run) -> None:
        with locks.COMPILE:
            self.fragments = tuple(new if run is old else run for run in self.fragments)


class _SiteRequest:
    """A cache miss at a site of Python code. It implements `compile_service.Request`."""

    def __init__(self, site: Site, state: State) -> None:
        self.site, self.state, self.options = site, state, site.options
        self.info = FragmentInfo(*site.where)
        self.fragment: Fragment | None = None  # None after a fallback.

    def is_full(self, limit: int) -> tuple[str, str] | None:
        site, info = self.site, self.info
        info.recompile = why_missed(site, self.state, site.translated)
        if len(site.translated) < limit:
            return None
        assert info.recompile
        reason = (
            f"was translated {limit} times, as the guard `{info.recompile.guard}` keeps failing"
        )
        return f"{info.function} {reason}", info.recompile.hint

    def translate(self) -> Run:
        site, state = self.site, self.state
        axes = {} if site.positions else site.policy.dynamic_axes(state)
        try:
            with gc_pause.paused(), markers.dynamic_axes(axes):
                fragment = translate(site, state, self.info)
        except ModeIsOn as mode:
            return self._eager_while_on(mode)
        if events.shows_guards():
            self.info.guards = fragment.diagnosis.statements()
        self.fragment = fragment
        return fragment.run

    def eager_fragment(self) -> Run:
        return self.site.uncompiled(hooked=False)

    def _eager_while_on(self, mode: ModeIsOn) -> Run:
        """A fragment that runs eagerly for as long as one of Paddle's untraceable modes is on.

        `full_graph` allows this fallback, as the mode is the caller's choice.
        """
        is_on, reason, at, plain = mode.is_on, mode.reason, mode.origin, self.eager_fragment()
        self.info.recompile = None
        self.info.fell_back = BreakInfo(reason.text, at.filename, at.lineno, reason.hint)
        return lambda state: plain(state) if is_on() else None


def why_missed(site: EntryPoint, state: State, fragments: list[Fragment]) -> Recompile | None:
    """The guard that failed in the fragment that came nearest to accepting the state."""
    failures = [fragment.diagnosis.explain(state) for fragment in reversed(fragments[-8:])]
    nearest = max(filter(None, failures), key=lambda failure: failure.held, default=None)
    if nearest is None:
        return None
    change = recompile_reasons.change(nearest.guard, nearest.found, bool(site.positions))
    return Recompile(*site.where, **change._asdict())


def clear() -> None:
    """Drop all fragments."""
    with locks.COMPILE:
        for site in list(_roots):
            site.clear()
        for scope in list(_scopes.values()):
            scope.found.clear()


@contextlib.contextmanager
def fresh_cache() -> Iterator[None]:
    """Run the block with an empty cache of fragments, and restore the old cache afterwards."""
    with locks.COMPILE:
        saved = [(site, dict(vars(site))) for site in _roots]
        clear()
    try:
        yield
    finally:
        with locks.COMPILE:
            clear()
            for site, attributes in saved:
                vars(site).update(attributes)
