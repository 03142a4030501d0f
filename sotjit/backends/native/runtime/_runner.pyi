from collections.abc import Callable
from typing import Any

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
        output_dtypes: tuple[str, ...],
        exactly: Callable[..., bytes],
        inputs: int,
        sizes: int,
        /,
    ) -> None: ...
    def __call__(self, *arguments: Any) -> Any: ...

def configure(
    data_ptr: Callable[[Any], int],
    is_contiguous: Callable[[Any], bool],
    contiguous_copy: Callable[[Any], Any],
    output_maker: Callable[[list[int], str], tuple[Any, ...]],
    /,
) -> None: ...
def set_pool(address: int, /) -> None: ...
