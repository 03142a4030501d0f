"""The callable object that `symbolic_translate` returns for a function."""

from __future__ import annotations

import bdb
import copy
import functools
import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any

import paddle

from sotjit.config import Options
from sotjit.paddle_compat.jit import StaticFunction
from sotjit.runtime._hook import Entry
from sotjit.runtime.code_cache import Scope, Site
from sotjit.runtime.policy import DECORATED, Policy
from sotjit.semantics import wrapper_rules
from sotjit.semantics.tracer import rule

# The modules whose trace functions must see every line. The last one raises Ctrl-C at a line.
_DEBUGGERS = ("pydevd", "_pydevd", "debugpy", "sotjit.codegen.interrupts")


class Translated(Entry):
    """A decorated callable. Calling it goes straight to the trampoline, with no frame of ours."""

    def __init__(
        self,
        target: Any,
        options: Options,
        stands_for: Any = None,
        owners: Sequence[object] = (),
        policy: Policy = DECORATED,
    ) -> None:
        """Wrap `target`, whose site is chosen by the code of `stands_for` if that is given.

        With `owners`, the site is not shared with other callables, and lasts as long as they all
        live.
        """
        self._target, named = target, target if stands_for is None else stands_for
        self._site = _site_for(named, Scope.of(options), [*owners], policy)
        if not isinstance(target, paddle.nn.Layer):
            own = ("__dict__",) if inspect.isfunction(target) else ()
            functools.update_wrapper(self, target, updated=own)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The wrapped function's own type, so that `inspect.isfunction` accepts this object.

        `paddle.jit.save` and many other tools require that.
        """
        kind = type(self._target)
        return kind if kind in (types.FunctionType, types.MethodType) else type(self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or type(self._target) is not types.FunctionType:
            return self
        return types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name in ("_target", "_site"):
            raise AttributeError(name)
        return getattr(self._target, name)

    def __repr__(self) -> str:
        return f"<sotjit translation of {self._target!r}>"

    def __reduce__(self) -> Any:
        module = sys.modules.get(self.__dict__.get("__module__", ""))
        path = self.__dict__.get("__qualname__", "")
        member = lambda owner, name: getattr(owner, name, None)
        if functools.reduce(member, path.split("."), module) is self:
            return path  # As for any function, by its name.
        return Translated, (self._target, self._site.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Translated:
        target = copy.deepcopy(self._target, memo)
        return self if target is self._target else Translated(target, self._site.options)

    def _is_debugging(self) -> bool:
        if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
            return True
        tracer = sys.gettrace()
        owner = getattr(tracer, "__self__", tracer)
        module = getattr(owner, "__module__", None) or ""
        return isinstance(owner, bdb.Bdb) or module.startswith(_DEBUGGERS)


def _site_for(target: Any, scope: Scope, owners: list[object], policy: Policy) -> Site:
    """The site for calls of a callable, found through the code that it finally runs.

    Layers and nested decorators get a site each, so that many models do not share one cache.
    """
    inner = target
    while type(inner) is not types.FunctionType:
        if isinstance(inner, functools.partial):
            inner = inner.func
        elif isinstance(inner, Translated):
            owners.append(inner)
            inner = inner._target
        elif isinstance(inner, StaticFunction):
            inner = inner.dygraph_function
        elif isinstance(inner, paddle.nn.Layer):
            owners.append(inner)
            inner = type(inner).forward
        elif inspect.ismethod(inner):
            owners += [inner.__self__] if isinstance(inner.__self__, paddle.nn.Layer) else []
            inner = inner.__func__
        elif inspect.isfunction(call := type(inner).__call__):
            inner = call
        else:
            inner = _call
            owners.append(target if type(target).__weakrefoffset__ else type(target))
    wrapped = getattr(inspect.unwrap(inner), "__code__", inner.__code__)
    if wrapped is not inner.__code__:
        owners.append(inner.__code__)
    return scope.root(wrapped, owners, policy)


def _call() -> None:
    """A placeholder whose code object identifies the site of a callable with no Python code."""


rule(Entry.__call__)(wrapper_rules.call_translated)
