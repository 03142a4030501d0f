"""Complex tensors and Fourier transforms in native code, against eager."""

import numpy as np
import paddle
import pytest
from ops.samples import SAMPLES, spectral
from ops.trial import trial
from paddle import fft, signal

import sotjit
from sotjit.backends.native.runtime.profile import profile
from sotjit.prims.lowerings.registry import COMPLEX_RULES, RULES

CALLS = spectral.COMPLEX_CALLS | {
    name: draw for name, draw in spectral.SAMPLES.items() if name in COMPLEX_RULES
}


@pytest.mark.parametrize("name", CALLS)
def test_the_complex_lowering_gives_what_eager_does(name, monkeypatch):
    monkeypatch.setitem(SAMPLES, name, CALLS[name])
    names = set()
    for seed in range(40):
        fragments = trial(name, seed, "native").fragments
        names.update(node.name.removesuffix("_") for info in fragments for node in info.kernels())
        if name in names and seed >= (4 if name in RULES else 8):
            break
    assert name in names


def tensor(*shape, dtype="float32"):
    data = np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    return paddle.to_tensor(data, stop_gradient=False)


def with_gradients(function):
    def step(*inputs):
        result = function(*inputs)
        return result.detach().clone(), *paddle.grad(result.square().sum(), inputs)

    return step


def compare(function, *calls, graphs=1, tolerance=1e-5, **options):
    """Require eager's results from graphs with no eager op. Returns the labels of the launches."""
    sotjit.reset()
    compiled = sotjit.symbolic_translate(function, **options)
    with sotjit.record() as report, profile() as launches:
        results = [compiled(*inputs) for inputs in calls]
    for inputs, found in zip(calls, results):
        for ours, theirs in zip(found, function(*inputs), strict=True):
            largest = np.abs(theirs.numpy()).max()
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 0, tolerance * largest)
    assert len(report.graphs) == graphs
    for info, graph in zip(report.fragments, report.graphs):
        assert {node.name for node in graph.nodes if node not in info.kernels()} <= {"detach"}
    return " ".join(launches)


@pytest.mark.parametrize("length", [128, 225, 400, 462, 511, 1001, 4096])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_kernel_transforms_any_length_along_any_axis(length, axis):
    def function(x):
        z = fft.ifft(fft.fft(x, axis=axis, norm="ortho") * 2j, axis=axis)
        return fft.irfft(fft.rfft(z.imag() * x, axis=axis), length, axis)

    x = tensor(*(length, 37)[:: -1 if axis else 1], dtype="float64" if length % 3 else "float32")
    labels = compare(with_gradients(function), [x])
    assert "dft" in labels


def test_one_graph_transforms_all_short_lengths():
    function = lambda x: fft.irfft(fft.rfft(x) * 1j + fft.fft(x)[:, :1], x.shape[1])
    calls = [[tensor(3, n)] for n in (12, 7, 8, 30, 121, 26)]
    compare(with_gradients(function), *calls, dynamic=True)


def spectral_layer(x, low, high):
    m, spectrum = low.shape[2], fft.rfft2(x)
    out = paddle.zeros(spectrum.shape, "complex64")
    mix = lambda part, weight: paddle.einsum("bixy,ioxy->boxy", part, paddle.as_complex(weight))
    out[:, :, :m, :m] = mix(spectrum[:, :, :m, :m], low)
    out[:, :, -m:, :m] = mix(spectrum[:, :, -m:, :m], high)
    return fft.irfft2(out, s=x.shape[-2:])


def test_a_few_modes_of_a_long_transform_are_a_matrix_product():
    inputs = tensor(2, 3, 256, 250), tensor(3, 3, 4, 4, 2), tensor(3, 3, 4, 4, 2)
    assert "dft" not in compare(with_gradients(spectral_layer), inputs)


def test_pruned_modes_may_overlap_at_other_sizes():
    weights = tensor(4, 4, 5, 5, 2), tensor(4, 4, 5, 5, 2)
    calls = [[tensor(6, 4, *grid), *weights] for grid in ((24, 40), (7, 21), (17, 33))]
    compare(with_gradients(spectral_layer), *calls, graphs=2)


def test_a_spectrogram_of_any_length_is_one_graph_and_silence_stays_zero():
    def spectrogram(wave):
        return [signal.stft(wave, 256, 96, 200, paddle.linspace(0, 1, 200)).abs()]

    waves = [tensor(2, n).detach() * 1e6 for n in (3000, 2500, 4100)]
    waves[0][:, 1000:2000] = 0
    compare(spectrogram, *([x] for x in waves), dynamic=True)
    (silent,) = sotjit.symbolic_translate(spectrogram)(waves[0])
    assert not silent[:, :, 12:19].numpy().any()


def test_the_inverse_of_a_spectrogram_is_the_signal():
    round_trip = lambda x: signal.istft(signal.stft(x, 64, 16) * 2, 64, 16)
    x = tensor(2, 640).detach()
    with sotjit.record() as report:
        result = sotjit.symbolic_translate(round_trip)(x)
    np.testing.assert_allclose(result.numpy(), 2 * x.numpy(), atol=1e-5)
    native = {node.name for info in report.fragments for node in info.kernels()}
    assert {"frame", "fft_r2c", "fft_c2r", "overlap_add"} <= native


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_modulus_and_phase_keep_special_values(dtype):
    parts = [0.0, -0.0, 1.0, -0.3, 3e38, -1e-38, np.inf, -np.inf, np.nan]
    z = paddle.to_tensor(np.array([complex(a, b) for a in parts for b in parts], dtype))
    polar = lambda z: (z.abs(), z.angle())
    sotjit.reset()
    for ours, theirs in zip(sotjit.symbolic_translate(polar)(z), polar(z)):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 8 * np.finfo(dtype).eps, 1e-44)
    assert sotjit.stats().eager_ops == 0


def test_a_complex_product_has_its_true_second_gradient():
    """Eager's lacks a conjugate, as docs/limits.md says."""
    z, x = paddle.to_tensor([1 + 2j], stop_gradient=False), tensor(1)
    sotjit.reset()
    result = sotjit.symbolic_translate(lambda z, x: z * z * x)(z, x)
    (first,) = paddle.grad(result, z, create_graph=True)
    by_z, by_x = paddle.grad(first * (1 + 3j), [z, x])  # Of 2 * x * (z.real + 3 * z.imag).
    found = [each.item() for each in (first, by_z, by_x)]
    np.testing.assert_allclose(found, [(2 - 4j) * x.item(), (2 + 6j) * x.item(), 14], 1e-6)
    assert sotjit.stats().eager_ops == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(5, 3, 7, 19), (2, 300, 2, 8), (8, 4, 4, 32)])
def test_a_product_with_a_trailing_batch_is_not_transposed(sizes, dtype):
    (b, i, o, x), mix = sizes, lambda u, w: paddle.einsum("bix,oix->box", u, w)
    inputs = tensor(b, i, x, dtype=dtype), tensor(o, i, x, dtype=dtype)
    assert "lanewise_matmul" in compare(with_gradients(mix), inputs)


def test_a_complex_op_with_no_lowering_leaves_the_backward_pass_native():
    def step(x, z):
        y = fft.irfft(paddle.tanh(fft.rfft(x * 0.01) * z) + paddle.sinh(z))  # 1031 is a prime.
        return paddle.grad(y.square().sum(), [x, z])

    z = paddle.as_complex(tensor(516, 2).detach() * 0.1)
    z.stop_gradient, x = False, tensor(2, 1031)
    with sotjit.record() as report:
        found = sotjit.symbolic_translate(step)(x, z)
    for ours, theirs in zip(found, step(x, z)):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-7)
    assert "gradients" in {node.name for node in report.fragments[0].kernels()}


def test_a_factorised_weight_is_one_graph_for_all_sizes():
    def mix(x, u, v):
        z, left, right = map(paddle.as_complex, (x, u, v))
        return paddle.einsum("bix,ir,orx->box", z, left, right).abs()

    weights = tensor(4, 3, 2), tensor(5, 3, 9, 2)
    compare(with_gradients(mix), *([tensor(n, 4, 9, 2), *weights] for n in (2, 7, 300)), graphs=2)


def test_a_convolution_by_padded_transforms_is_one_graph_for_all_lengths():
    def convolve(x, k):
        return fft.irfft(fft.rfft(x, 64) * fft.rfft(k, 64))[:, : x.shape[1]]

    calls = ([tensor(3, n), tensor(5)] for n in (20, 31, 9))
    compare(with_gradients(convolve), *calls, dynamic=True)


@pytest.mark.parametrize(
    "options", [{"freeze": True}, {"precision": "bf16"}, {"freeze": True, "weights": "int8"}]
)
def test_a_complex_result_under_other_options(options):
    layer = paddle.nn.Linear(64, 64)
    function, x = lambda x: fft.rfft(layer(x)) * fft.rfft(layer.bias + 1), tensor(40, 64)
    sotjit.reset()
    with paddle.no_grad():
        found, expected = sotjit.symbolic_translate(function, **options)(x), function(x).numpy()
    np.testing.assert_allclose(found.numpy(), expected, atol=0.02 * np.abs(expected).max())
    assert found.dtype == paddle.complex64 and sotjit.stats().eager_ops == 0


def test_a_transforms_matrix_is_never_quantized():
    bias = paddle.nn.Linear(1, 32).bias
    function = lambda x: [fft.rfft(x + bias).abs()]
    with paddle.no_grad():
        assert "matmul" in compare(function, [tensor(40, 32)], freeze=True, weights="int8")
