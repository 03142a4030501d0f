"""The FFT kernel and the lanewise product agree with NumPy, for each vector width and layout."""

import numpy as np
import pytest
from support.kernel_harness import MACHINES
from support.native_comparison import floats

from sotjit.backends.native.kernels import fft, lanewise, tasks
from sotjit.prims.attributes import Transform

NAMES = "float32", "float64", "threads", "NEON tiles", "AVX-512 tiles", "symbolic"


@pytest.fixture(params=NAMES)
def machine(request, monkeypatch):
    monkeypatch.setattr(tasks, "_CYCLES_PER_THREAD", 1)
    return MACHINES[request.param]


def assert_close(found, expected):
    slack = (3e-6 if found.itemsize == 4 else 1e-13) * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, 0, slack)


@pytest.mark.parametrize("sources, targets", [(2, 2), (1, 2), (2, 1)])
@pytest.mark.parametrize("axis", [1, 2])
def test_transforms(sources, targets, axis, machine):
    for n in (1, 2, 3, 4, 6, 7, 16, 30, 49, 97, 128, 360, 2002):
        turns, half = 2 * np.pi * np.arange(n) / n, n // 2 + 1
        roots = np.stack([np.cos(turns), np.sin(turns)], 1).astype(machine.dtype)
        for sign, count in ((-1, half), (1, half), (1, n)):
            given, wanted = (
                count if own > other else n
                for own, other in [(sources, targets), (targets, sources)]
            )
            x = np.moveaxis(floats(sources, 35, given, dtype=machine.dtype), 2, axis).copy()
            out = np.moveaxis(np.full((targets, 35, wanted), np.nan, x.dtype), 2, axis).copy()
            machine.run(fft.dft, x, roots, out, attrs=Transform(axis, n, sign, 0.5))
            z = np.moveaxis(x[:1] + 1j * (x[1:] if sources == 2 else 0), axis, 2).astype(complex)
            z = (np.fft.fft if sign < 0 else np.fft.ifft)(z, n, norm="ortho")[..., :wanted]
            assert_close(np.moveaxis(out, axis, 2), np.concatenate([z.real, z.imag])[:targets])


@pytest.mark.parametrize("sizes", [(1, 1, 1, 8), (5, 3, 7, 19), (4, 600, 4, 32)])
@pytest.mark.parametrize("step", [1, 2])
def test_lanewise_products(sizes, step, machine):
    rows, depth, columns, batch = sizes
    a = floats(depth, rows, batch, dtype=machine.dtype).swapaxes(0, 1)
    b = floats(depth, columns, batch * step, dtype=machine.dtype)[..., ::step]
    out = np.full((rows, columns, batch), np.nan, machine.dtype)
    machine.run(lanewise.lanewise_matmul, a, b, out)
    assert_close(out, np.einsum("mkb,knb->mnb", a.astype(float), b))
