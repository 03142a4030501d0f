"""The state of Paddle's random generator for the CPU, which all threads share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import paddle
from paddle.base import core, libpaddle

from sotjit.paddle_compat import _twister, versions

# `phi::DefaultCPUGenerator()` and `phi::Generator::GetCPUEngine()`. Each returns a `shared_ptr`.
_FUNCTIONS = "_ZN3phi19DefaultCPUGeneratorEv", "_ZN3phi9Generator12GetCPUEngineEv"
# The virtual table of libstdc++'s control block for such a pointer, whose layout `_twister.c` uses.
_CONTROL_BLOCK = (
    "_ZTVSt23_Sp_counted_ptr_inplaceIN3phi9GeneratorESaI{}ELN9__gnu_cxx12_Lock_policyE2EE"
)
_ALLOCATORS = "S1_", "v"  # As GCC before 12, and since, names its allocator.
_STATE_WORDS = 313


@contextlib.contextmanager
def private_stream(seed: int) -> Iterator[None]:
    """Random ops draw from a spare state meanwhile, so the user's stream does not move."""
    generator = core.default_cpu_generator()
    users = generator.get_state_index()
    try:
        generator.set_state_index(_spare_state())
        generator.manual_seed(seed)
        yield
    finally:
        generator.set_state_index(users)


@functools.cache
def _spare_state() -> int:
    generator = core.default_cpu_generator()
    return int(generator.register_state_index(generator.get_state()))


def can_fill_masks() -> bool:
    return _functions() is not None


def fill_mask(address: int, count: int, rate: float) -> None:
    """Draws `count` bytes as dropout would. Each says whether an element is kept."""
    functions = _functions()
    assert functions and 0 <= rate < 1
    _twister.fill_mask(*functions, address, count, rate)


@functools.cache
def _functions() -> tuple[int, int] | None:
    """The addresses of the two C++ functions, if they are safe to call and lead to the state."""
    library = ctypes.CDLL(libpaddle.__file__)
    if not _has_known_abi(library):
        return None
    first, second = (ctypes.cast(library[x], ctypes.c_void_p).value or 0 for x in _FUNCTIONS)
    text = bytes(core.default_cpu_generator().get_state().__getstate__()[-1])
    words = (ctypes.c_uint64 * _STATE_WORDS).from_address(_twister.state_address(first, second))
    return (first, second) if list(map(int, text.split())) == list(words) else None


def _has_known_abi(library: ctypes.CDLL) -> bool:
    """A symbol's name leaves out the type that it returns, so only the version vouches for that."""
    return (
        paddle.__version__ in versions.TESTED
        and all(hasattr(library, name) for name in _FUNCTIONS)
        and any(hasattr(library, _CONTROL_BLOCK.format(name)) for name in _ALLOCATORS)
    )
