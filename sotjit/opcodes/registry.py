"""The table of handlers, and the instructions that are left to CPython on purpose."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.interpreter.eval_loop import Handler

H = TypeVar("H", bound=Callable[..., Any])
HANDLERS: dict[str, Handler] = {}


def handles(*ops: str) -> Callable[[H], H]:
    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _refuse(construct: str, *_: object) -> None:
    raise Break(graph_breaks.UNSUPPORTED, construct)


for _construct, _ops in {
    "except*": "CHECK_EG_MATCH PREP_RERAISE_STAR",
    "this use of typing or except*": "CALL_INTRINSIC_1 CALL_INTRINSIC_2",
    "this class body": """DELETE_NAME LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF
        LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS SETUP_ANNOTATIONS""",
    # The rest occur only in code that is never entered.
    "async code": """ASYNC_GEN_WRAP BEFORE_ASYNC_WITH END_ASYNC_FOR GET_AITER GET_ANEXT
        GET_AWAITABLE""",
    "a module's body": "IMPORT_STAR PRINT_EXPR",
    "an instruction that decoding jumps over": "CLEANUP_THROW END_FOR END_SEND STOPITERATION_ERROR",
}.items():
    handles(*_ops.split())(functools.partial(_refuse, _construct))
