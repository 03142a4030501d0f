from collections.abc import Callable
from typing import Any

RUN_LOOPS: int
RUN_CHECK: int

class Bound:
    """Gives the outputs, or None, having done nothing, if it cannot safely write its inputs."""

    def __init__(
        self,
        table: bytes,
        inputs: int,
        outputs: tuple[tuple[Any, ...], ...],
        spans: bytes,
        arena: int,
        scratch: int,
        keep: object,
        /,
    ) -> None: ...
    def __call__(self, *inputs: Any) -> Any: ...

def configure(
    data_ptr: Callable[[Any], int],
    is_contiguous: Callable[[Any], bool],
    contiguous_copy: Callable[[Any], Any],
    /,
) -> None: ...
