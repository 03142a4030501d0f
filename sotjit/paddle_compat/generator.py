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
    """A context in which random ops draw from a spare state, leaving the user's unchanged."""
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
    """Draw a dropout mask of `count` bytes at `address`. Each says whether an element is kept."""
    functions = _functions()
    assert functions and 0 <= rate < 1
    _twister.fill_mask(*functions, address, count, rate)


@functools.cache
def _functions() -> tuple[int, int] | None:
    """The addresses of Paddle's C++ getters for its CPU generator and that generator's engine.

    It is None if the ABI is unknown, or if the state read through them is not the one that Paddle's
    Python API reports.
    """
    library = ctypes.CDLL(libpaddle.__file__)
    if not _has_known_abi(library):
        return None
    first, second = (ctypes.cast(library[x], ctypes.c_void_p).value or 0 for x in _FUNCTIONS)
    text = bytes(core.default_cpu_generator().get_state().__getstate__()[-1])
    words = (ctypes.c_uint64 * _STATE_WORDS).from_address(_twister.state_address(first, second))
    return (first, second) if list(map(int, text.split())) == list(words) else None


def _has_known_abi(library: ctypes.CDLL) -> bool:
    """Whether Paddle's library has the C++ symbols and the layout that `_twister.c` expects.

    A mangled name omits the return type, so the version must also be a tested one.
    """
    return (
        paddle.__version__ in versions.TESTED
        and all(hasattr(library, name) for name in _FUNCTIONS)
        and any(hasattr(library, _CONTROL_BLOCK.format(name)) for name in _ALLOCATORS)
    )
