"""The cache. A site is a place where translated code starts: a call, or a point after a break.

The trampoline in _hook.c tries a site's `fragments` in turn and calls `miss` if none fits. For a
frame that it meets, the hook looks in a scope's `found` and calls `discover` if the code is new.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from sotjit import config, errors
from sotjit.codegen.fragment import Fragment
from sotjit.codegen.interrupts import raising_in_first_block
from sotjit.codegen.resume import Positions, Resume, make_resume
from sotjit.config import Options
from sotjit.cpython.resume_functions import is_resume_function
from sotjit.diagnostics import events, recompile_reasons
from sotjit.diagnostics.events import FragmentInfo, Recompile
from sotjit.directives import graph_breaks, markers
from sotjit.directives.graph_breaks import BreakInfo, GraphBreakError, Resumption
from sotjit.guards.dynamic_shapes import ShapeProfile
from sotjit.host import locks, system
from sotjit.runtime import gc_pause, progress
from sotjit.runtime.auto.frame_filter import may_meet_tensors
from sotjit.runtime.translate import translate
from sotjit.semantics.paddle.eager_modes import ModeIsOn

Run = Callable[[list[Any]], Any]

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
        # What steps and the sites after a break hold. The collector cannot see who holds those,
        # so they would keep the scope and its custom backend for ever.
        self.borrowed: Scope = weakref.proxy(self) if callable(options.backend) else self

    @staticmethod
    def of(options: Options) -> Scope:
        key = tuple(id(value) if callable(value) else value for value in vars(options).values())
        if not (scope := _scopes.get(key)):
            scope = _scopes.setdefault(key, Scope(options))
            (_custom_scopes if callable(options.backend) else _builtin_scopes).append(scope)
        return scope

    def root(self, code: CodeType, *owners: object) -> Site:
        """The site for calls of this code. Each of `owners` has its own, which goes with it."""
        key = tuple(map(id, (code, *owners)))
        with locks.COMPILE:
            if key not in self.roots:
                forget = functools.partial(self._forget_root, key)
                site = Site(self, code.co_qualname, code.co_filename, code.co_firstlineno)
                self.roots[key] = site, [weakref.ref(part, forget) for part in (code, *owners)]
                _roots.add(site)
            return self.roots[key][0]

    def _forget_root(
        self, key: tuple[int, ...], _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if (entry := self.roots.pop(key, None)) and not is_finalizing():
            entry[0].clear()

    def discover(self, code: CodeType) -> Site | None:
        skipped = is_resume_function(code) or (
            markers.is_library(code) and code not in markers.DISABLED
        )
        self.found[id(code)] = site = None if skipped else self.root(code)
        self.watchers[id(code)] = weakref.ref(code, functools.partial(self._forget_code, id(code)))
        return site

    def _forget_code(self, code_id: int, _: object) -> None:
        self.found.pop(code_id, None)
        self.watchers.pop(code_id, None)


class _CycleBreaker:
    """Empties the sites after a call's breaks, once the call's own site has let go of them.

    They name each other in their steps' code objects, where Python's collector cannot look.
    """

    def __init__(self, resumes: dict[Positions, Site]) -> None:
        self.resumes = resumes

    def __del__(self) -> None:
        for site in list(self.resumes.values()):
            site.fragments, site.translated, site.steps = (), [], {}


class Site:
    decorated = False  # The user asked for this code, so it is translated even with no tensors.
    # From a call's state to the axes of its tensors that the user has left open.
    open_axes: Callable[[list[Any]], dict[int, tuple[int, ...]]] | None = None
    # The rest are shared by a call's site and all the sites after its breaks.
    # Whether a state that no fragment fits is translated, given also whether it follows a break.
    is_wanted: Callable[[list[Any], bool], bool] | None = None
    history: ShapeProfile
    resumes: dict[Positions, Site]

    def __init__(
        self,
        scope: Scope,
        function: str,
        filename: str,
        lineno: int,
        root: Site | None = None,
        positions: Positions = (),
    ) -> None:
        self.scope, self.options, self.positions = scope, scope.options, positions
        self.where = function, filename, lineno
        self.clear()
        if root:
            self.history, self.resumes = root.history, root.resumes
            self.is_wanted = root.is_wanted

    def clear(self) -> None:
        self.fragments: tuple[Run, ...] = ()
        self.translated: list[Fragment] = []
        self.steps: dict[Any, Resume] = {}
        self.history, self.resumes = {}, {}
        self._breaker = _CycleBreaker(self.resumes)

    def step(self, positions: Positions, hooked: bool, how: Resumption) -> Resume:
        key = positions, hooked, how
        if key not in self.steps:
            self.steps[key] = make_resume(
                positions, self._resume, self.scope.borrowed if hooked else None, how
            )
        return self.steps[key]

    def _resume(self, positions: Positions) -> Site:
        if positions not in self.resumes:
            users = (
                p
                for p in reversed(positions)
                if not markers.is_library_file(p.listing.code.co_filename)
            )
            listing, instruction, _ = next(users, positions[-1])
            where = listing.code.co_qualname, listing.code.co_filename, listing.lineno(instruction)
            self.resumes[positions] = Site(self.scope.borrowed, *where, self, positions)
        return self.resumes[positions]

    def miss(self, state: list[Any], tried: tuple[Any, ...]) -> Any:
        is_declined = self.is_wanted and not self.is_wanted(state, bool(self.positions))
        if is_declined or config.switch("SOTJIT_DISABLE"):
            return self.step(self.positions, False, Resumption.REST), state
        with locks.COMPILE:
            if adds := self.fragments is tried:  # Otherwise they have changed meanwhile.
                self._add(state)
            known = self.fragments
        fresh = [fragment for fragment in known if fragment not in tried]
        for fragment in fresh:
            if outcome := fragment(state):
                return outcome
        if threading.active_count() > 1 or not adds or not fresh:
            return self.miss(state, known) if fresh or not adds else self._plain(False)(state)
        try:
            raise AssertionError(
                f"a new guard fails: {self._why_missed(state, self.translated[-1:])}"
            )
        except AssertionError as error:
            errors.report_internal(error, self.where[0])
        return self._plain(hooked=False)(state)

    def interrupt(self, state: list[Any], error: BaseException) -> Any:
        """The step that gives the suspended frames an exception, unless it is one of our own."""
        if isinstance(error, GraphBreakError | errors.InternalError):
            return None
        if not self.positions:
            plain = self.step((), False, Resumption.REST)
            step = markers.is_signalled(error) and raising_in_first_block(plain, state[0], error)
            return (step, state) if step else None
        return self.step(self.positions, False, Resumption.RAISE), [*state, error]

    def _plain(self, hooked: bool) -> Run:
        step = self.step(self.positions, hooked, Resumption.REST)
        return lambda state: (step, state)

    def _add(self, state: list[Any]) -> None:
        if not (self.positions or self.decorated or self.translated):
            if (disabled := state[0] in markers.DISABLED) or not may_meet_tensors(*state):
                self.fragments = (self._plain(hooked=not disabled),)
                return
        started, info = time.perf_counter(), FragmentInfo(*self.where)
        try:
            info.recompile = self._why_missed(state, self.translated)
            if len(self.translated) >= graph_breaks.MAX_FRAGMENTS:
                run = self._give_up(info, self._at_limit(info))
            else:
                fragment = self._translate(state, info)
                run = fragment.run
                if events.shows_guards():
                    info.guards = fragment.diagnosis.statements()
                if info.is_transient:
                    run = self._once(self._timed(run, info))
                else:
                    self.translated.append(fragment)
        except GraphBreakError as error:
            raise error.with_traceback(None) from None
        except ModeIsOn as mode:
            run = self._while_on(info, mode)
        except RecursionError:
            run = self._give_up(info, ("tracing needs more of Python's stack", "Nest less deeply."))
        except Exception as error:
            markers.reraise_if_signalled(error)
            errors.report_internal(error, f"{info.function} ({info.filename}:{info.lineno})")
            run = self._give_up(info, (f"sotjit failed: {error!r}", "Please report this."))
        self.fragments = (*self.fragments, run)
        info.seconds = time.perf_counter() - started
        events.announce(info)
        if info.watchers and not info.is_transient:
            self._replace(run, self._timed(run, info))

    def _translate(self, state: list[Any], info: FragmentInfo) -> Fragment:
        axes = self.open_axes(state) if self.open_axes else {}
        with progress.shown(info.function), gc_pause.paused(), markers.dynamic_axes(axes):
            fragment = translate(self, state, info)
        if info.graph:  # What eager calls and the compiler have freed would stay beside our arenas.
            system.trim_heap()
        return fragment

    def _once(self, run: Run) -> Run:
        def once(state: list[Any]) -> Any:
            with locks.COMPILE:
                self.fragments = tuple(each for each in self.fragments if each is not once)
            return run(state)

        return once

    def _replace(self, old: Run, new: Run) -> None:
        with locks.COMPILE:
            self.fragments = tuple(new if run is old else run for run in self.fragments)

    def _timed(self, run: Run, info: FragmentInfo) -> Run:
        def timed(state: list[Any]) -> Any:
            if not info.watchers:
                self._replace(timed, run)
                return run(state)
            started = time.perf_counter()
            if outcome := run(state):
                info.count_call(time.perf_counter() - started)
            return outcome

        return timed

    def _at_limit(self, info: FragmentInfo) -> tuple[str, str]:
        assert info.recompile
        reason = (
            f"{info.function} was translated {graph_breaks.MAX_FRAGMENTS} times, "
            f"as the guard `{info.recompile.guard}` keeps failing"
        )
        hint = info.recompile.hint
        if self.options.full_graph:
            raise GraphBreakError(BreakInfo(reason, info.filename, info.lineno, hint))
        message = f"{reason}. From now on it runs eagerly for new values. {hint}"
        warnings.warn_explicit(message, errors.SotjitWarning, info.filename, info.lineno)
        return reason, hint

    def _give_up(self, info: FragmentInfo, why: tuple[str, str]) -> Run:
        info.graph, info.groups, info.broke = None, (), None
        info.fell_back = BreakInfo(why[0], info.filename, info.lineno, why[1])
        return self._plain(hooked=False)

    def _while_on(self, info: FragmentInfo, mode: ModeIsOn) -> Run:
        """`full_graph` allows this fallback, as the mode is the caller's choice."""
        is_on, reason, at, plain = mode.is_on, mode.reason, mode.origin, self._plain(hooked=False)
        info.recompile = None
        info.fell_back = BreakInfo(reason.text, at.filename, at.lineno, reason.hint)
        return lambda state: plain(state) if is_on() else None

    def _why_missed(self, state: list[Any], fragments: list[Fragment]) -> Recompile | None:
        """The guard that failed in the fragment that came nearest to fitting."""
        failures = [fragment.diagnosis.explain(state) for fragment in reversed(fragments[-8:])]
        nearest = max(filter(None, failures), key=lambda failure: failure.held, default=None)
        if nearest is None:
            return None
        return Recompile(
            *self.where, **recompile_reasons.change(nearest.guard, nearest.found)._asdict()
        )


def clear() -> None:
    """Drop all fragments."""
    with locks.COMPILE:
        for site in list(_roots):
            site.clear()
        for scope in list(_scopes.values()):
            scope.found.clear()


@contextlib.contextmanager
def fresh_cache() -> Iterator[None]:
    """Set all fragments aside for a while."""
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
