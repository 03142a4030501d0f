"""The registry of patches: every attribute of Paddle that sotjit ever replaces.

Importing sotjit patches nothing. A feature applies its group of patches when it is first needed,
and `restore` undoes a group. An attribute that the program has replaced since stays the program's.
Its wrapper may go on calling sotjit's replacement, which therefore checks `is_applied`.
"""

from __future__ import annotations

import enum
import functools
import gc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle
import paddle.inference
from paddle.base import core
from paddle.jit import api as jit_api
from paddle.jit.dy2static.program_translator import SymbolicStaticFunction
from paddle.optimizer import LBFGS

Method = Callable[..., Any]


class PatchGroup(enum.StrEnum):  # A string is hashed in C, and `is_applied` runs in each call.
    TO_STATIC = "calls of the functions that `to_static(full_graph=False)` returns"
    PREDICTORS = "the factories of `paddle.inference`, and some setters of its `Config`"
    LBFGS = "`LBFGS.step`, once `--auto` has found it hot"
    FREEZE = "`Tensor.set_value`"


_ABSENT = object()
_OWN_PACKAGES = "paddle", "sotjit"  # Their names for the predictors' factories keep their meaning.
_undos: dict[PatchGroup, list[Callable[[], object]]] = {}


def is_applied(group: PatchGroup) -> bool:
    return group in _undos


def restore(group: PatchGroup) -> None:
    """Undoes a group's patches, the latest first."""
    for undo in reversed(_undos.pop(group, [])):
        undo()


def replace_static_calls(call: Method, get: Method, before_save: Method) -> None:
    """Replaces `__call__` and `__get__` of static functions, and hooks `paddle.jit.save`."""
    _replace(PatchGroup.TO_STATIC, SymbolicStaticFunction, "__call__", call)
    _replace(PatchGroup.TO_STATIC, SymbolicStaticFunction, "__get__", get)
    jit_api._register_save_pre_hook(before_save)
    _undos[PatchGroup.TO_STATIC].append(lambda: jit_api._remove_save_pre_hook(before_save))


def replace_predictors(create_predictor: Method, pool: type) -> None:
    """Replaces `create_predictor` and `PredictorPool` in `paddle.inference`.

    Modules that have already imported either by name get the replacement too. A wrapper that the
    program has put in the place of either stays, as the replacement would not call it.
    """
    for name, factory in ("create_predictor", create_predictor), ("PredictorPool", pool):
        if getattr(paddle.inference, name) is getattr(core, name):
            _replace(PatchGroup.PREDICTORS, paddle.inference, name, factory)
    ours = {core.create_predictor: create_predictor, core.PredictorPool: pool}
    _rebind(ours)
    originals = {new: old for old, new in ours.items()}
    _undos.setdefault(PatchGroup.PREDICTORS, []).append(lambda: _rebind(originals))


def wrap_config_setters(names: Iterable[str], wrap: Callable[[str, Method], Method]) -> None:
    config = core.AnalysisConfig
    for name in names:
        _replace(PatchGroup.PREDICTORS, config, name, wrap(name, getattr(config, name)))


def wrap_lbfgs_step(wrap: Callable[[Any], Method]) -> None:
    _replace(PatchGroup.LBFGS, LBFGS, "step", wrap(LBFGS.step))


def watch_set_value(on_change: Callable[[paddle.Tensor], None]) -> None:
    """Patches `Tensor.set_value` to call `on_change` with the tensor afterwards.

    `set_state_dict` loads weights through that method, which does not change a tensor's version.
    """
    original = paddle.Tensor.set_value

    @functools.wraps(original)
    def set_value(self: paddle.Tensor, value: Any) -> None:
        original(self, value)
        on_change(self)

    _replace(PatchGroup.FREEZE, paddle.Tensor, "set_value", set_value)


def _replace(group: PatchGroup, owner: object, name: str, replacement: object) -> None:
    """Sets an attribute, even an inherited one, and records how to undo that."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)

    def undo() -> None:
        if vars(owner).get(name) is not replacement:
            return
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    _undos.setdefault(group, []).append(undo)


def _rebind(replacements: Mapping[Any, object]) -> None:
    """Swaps objects for their replacements in the globals of all the user's modules."""
    by_id = {id(old): new for old, new in replacements.items()}
    for namespace in gc.get_referrers(*replacements):
        is_globals = type(namespace) is dict and "__builtins__" in namespace
        if is_globals and str(namespace.get("__name__")).partition(".")[0] not in _OWN_PACKAGES:
            names = namespace.copy().items()
            namespace.update({name: by_id[id(x)] for name, x in names if id(x) in by_id})
