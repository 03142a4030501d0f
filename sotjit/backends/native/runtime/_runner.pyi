from collections.abc import Callable
from typing import Any

MOST_THREADS: int

class Runner:
    """Takes the inputs and then the sizes, and gives the outputs.

    It gives None, having done nothing, if it cannot safely write its inputs.
    """

    def __init__(
        self,
        words: bytes,
        formulas: bytes,
        numbers: bytes,
        addresses: bytes,
        constants: bytes,
        callees: tuple[Runner, ...],
        output_dtypes: tuple[str | bytes, ...],
        labels: tuple[str, ...],
        exactly: Callable[..., bytes],
        poll: Callable[[], object] | None,
        claim: object,
        inputs: int,
        sizes: int,
        /,
    ) -> None: ...
    def __call__(self, *arguments: Any) -> Any: ...

class OutputBlock:
    """A writable buffer of at least `size` bytes, which returns to a pool when it dies."""

    def __init__(self, size: int, /) -> None: ...

def configure(
    output_maker: Callable[[list[int], str], tuple[Any, ...]],
    data_ptr: Callable[[Any], int],
    is_contiguous: Callable[[Any], bool],
    holder_size: Callable[[Any], int],
    offset: Callable[[Any], int],
    share_buffer_to: Callable[[Any, Any], None],
    element_size: Callable[[Any], int],
    layout: Callable[[Any], tuple[list[int], list[int]]],
    new_holder: Callable[[], Any],
    placeholder: Any,
    /,
) -> None: ...
def free_idle_memory() -> None: ...
def share_cores(cores: int, cpus: bytes, /) -> None: ...
def work_alone() -> None: ...
def set_process_threads(threads: int, /) -> int: ...
def set_own_threads(threads: int, /) -> int: ...
def set_profiler(function: Callable[[tuple[str, ...], bytes], None] | None, /) -> None: ...
def clear_registers(file: Any, first: int, count: int, /) -> None: ...
