"""The twin that stands for a decorated Layer.

`forward` runs on the original, and so sees its real class. Hooks and other methods get the twin,
which equals the original and has its hash. Pickles name `Translated`, `translated_layer` and
`_bare_twin` here.
"""

from __future__ import annotations

import copy
import inspect
import operator
import types
import weakref
from typing import Any

import paddle

from sotjit.config import Options
from sotjit.paddle_compat.layers import has_forward_hooks
from sotjit.runtime import twin_classes
from sotjit.runtime.entries import Translated
from sotjit.runtime.methods import OwnMethod, own_methods
from sotjit.semantics import wrapper_rules
from sotjit.semantics.tracer import rule

_SLOTS = "__call__", "original_layer"  # Each twin is called through an object of its own.
_twin_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Twin:
    """The mixin that makes a twin act as its original Layer in comparisons, copies and pickles."""

    __slots__ = ()
    original_layer: Any
    __call__: Any

    def __init_subclass__(cls) -> None:
        """Skip the user's `__init_subclass__`, which might register the twin's class somewhere."""

    @property
    def __class__(self) -> type:
        return type(self.original_layer)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        self.original_layer.__class__ = cls = twin_classes.users_class(cls)
        vars(object)["__class__"].__set__(self, _twin_class(cls))

    def __eq__(self, other: object) -> Any:
        return self.original_layer == (other.original_layer if isinstance(other, Twin) else other)

    def __hash__(self) -> int:
        return hash(self.original_layer)

    vars(__hash__)["hashes_as"] = "original_layer"  # So the tracer takes that as the key in a dict.

    def __copy__(self) -> Any:
        return translated_layer(copy.copy(self.original_layer), self.__call__._site.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        layer = copy.deepcopy(self.original_layer, memo)
        if id(self) in memo:  # The Layer refers to its twin.
            return memo[id(self)]
        return translated_layer(layer, self.__call__._site.options)

    def __reduce_ex__(self, protocol: object) -> Any:
        return translated_layer, (self.original_layer, self.__call__._site.options)

    def __setstate__(self, state: Any) -> None:
        """Restore the Layer's state, or the (Layer, options) of an earlier release's pickle."""
        if type(state) is tuple and state and type(state[-1]) is Options:
            _attach(self, *state)
        else:
            self.original_layer.__setstate__(state)


class _SlottedTwin(Twin):
    """A `Twin` that declares the slots, so that twins share a layout and can change class."""

    __slots__ = _SLOTS


class LayerCall:
    """The callable that is traced when a twin is called.

    It holds the twin weakly, so that a dropped model is freed at once.
    """

    __slots__ = ("layer", "twin")

    def __init__(self, layer: Any, twin: Twin) -> None:
        self.layer, self.twin = layer, weakref.ref(twin)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.layer)

    def callee(self) -> Any:
        """The original Layer, or the twin's plain `__call__` if forward hooks must be given the
        twin.
        """
        layer = self.layer
        twin = self.twin() if has_forward_hooks(layer) else None
        return layer if twin is None else super(Twin, twin).__call__  # type: ignore[misc]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.callee()(*args, **kwargs)

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.layer], 0)


rule(LayerCall.__call__)(wrapper_rules.call_layer)


def translated_layer(layer: Any, options: Options) -> Any:
    """Make a twin: a Layer that shares all attributes with `layer`, and runs compiled."""
    twin = _bare_twin(type(layer))
    _attach(twin, layer, options)
    return twin


def _bare_twin(cls: type) -> Any:
    return object.__new__(_twin_class(cls))


def _twin_class(cls: type) -> type:
    twin_class = _twin_classes.get(id(cls))
    if twin_class is None:
        members = (each for base in cls.__mro__ for each in vars(base).items())
        slots = [name for name, value in members if type(value) is types.MemberDescriptorType]
        namespace: dict[str, Any] = {name: _shared_slot(name) for name in slots}
        if hasattr(cls, "__del__"):
            namespace["__del__"] = lambda twin: None  # The original's runs.
        try:
            twin_class = twin_classes.derive(_SlottedTwin, cls, namespace)
        except TypeError:  # Only one base may have slots.
            twin_class = twin_classes.derive(Twin, cls, namespace | {"__slots__": _SLOTS})
        _twin_classes[id(cls)] = twin_class
    known = type.__getattribute__(twin_class, "__dict__")
    for name in own_methods(cls) - known.keys():  # The class may have gained some.
        type.__setattr__(twin_class, name, OwnMethod(name))
    return twin_class


def _shared_slot(name: str) -> property:
    return property(
        lambda twin: getattr(twin.original_layer, name),
        lambda twin, value: object.__setattr__(twin.original_layer, name, value),
        lambda twin: object.__delattr__(twin.original_layer, name),
    )


def _attach(twin: Any, layer: Any, options: Options) -> None:
    call = Translated(LayerCall(layer, twin), options, stands_for=layer)
    for name, value in ("__dict__", layer.__dict__), ("original_layer", layer), ("__call__", call):
        object.__setattr__(twin, name, value)


def is_decorated(target: Any) -> bool:
    """Whether calling this function, method or Layer already goes through the JIT."""
    if isinstance(target, paddle.nn.Layer):
        return is_decorated(target.__call__) or is_decorated(target.forward)
    return isinstance(target.__func__ if type(target) is types.MethodType else target, Translated)


def undecorated(target: Any) -> Any:
    """The function or Layer that a decorated one wraps. Any other value is returned unchanged."""
    if isinstance(target, Twin):
        return target.original_layer
    if type(target) is types.MethodType and isinstance(target.__self__, paddle.nn.Layer):
        return types.MethodType(undecorated(target.__func__), target.__self__)
    inner = target._target if isinstance(target, Translated) else target
    return inner.layer if type(inner) is LayerCall else inner
