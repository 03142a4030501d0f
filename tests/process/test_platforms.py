"""Hardened processes, pinned threads, and other builds of Paddle and NumPy."""

import ctypes
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.processes import in_a_fork, run, save
from support.systems import IS_WINDOWS

import sotjit
from sotjit import symbolic_translate
from sotjit.paddle_compat import zero_copy

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
PR_SET_MDWE, PR_GET_MDWE = 65, 66
hardenable = pytest.mark.skipif(
    IS_WINDOWS or ctypes.CDLL(None).prctl(PR_GET_MDWE, 0, 0, 0, 0) != 0, reason="needs Linux 6.3"
)


def hardened(job):
    """What it gives and warns of, in a process that may not make memory executable."""

    def child():
        ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0)  # As systemd's MemoryDenyWriteExecute.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = job()
        ours = [str(x.message) for x in caught if x.category is sotjit.SotjitWarning]
        return result, ours, sotjit.stats().fallbacks

    result, messages, fallbacks = in_a_fork(child)
    assert len(messages) == 1 and "may not make memory executable" in messages[0]
    return result, fallbacks


@hardenable
def test_functions_and_models_run_eagerly_with_one_warning():
    save(net := nn.Linear(3, 2), InputSpec([None, 3]))
    x = paddle.ones([2, 3])
    sotjit.load("model")(x)  # The disk cache has its code.

    def job():
        compiled = symbolic_translate(lambda x: x * 2 + 1, full_graph=True)
        return compiled(x[0]).tolist(), sotjit.load("model")(x)[0].tolist()

    (first, second), fallbacks = hardened(job)
    assert first == [3, 3, 3] and fallbacks == 2
    np.testing.assert_allclose(second, net(x).numpy(), 1e-5)


@hardenable
def test_hardening_after_a_warm_up():
    layer, x = nn.Sequential(nn.Linear(40, 40), nn.Mish()), paddle.rand([5, 40])
    trained, frozen = symbolic_translate(layer), symbolic_translate(layer, freeze=True)

    def job(trained=trained, frozen=frozen):
        (gradient,) = paddle.grad(trained(x), layer[0].weight)  # This pass was never compiled.
        layer.set_state_dict({name: w * 2 for name, w in layer.state_dict().items()})
        with paddle.no_grad():
            return [gradient.numpy(), frozen(x).numpy(), frozen(x[0]).numpy()]

    trained(x)
    with paddle.no_grad():
        frozen(x)
    found, fallbacks = hardened(job)
    for ours, eagers in zip(found, job(layer, layer), strict=True):
        np.testing.assert_allclose(ours, eagers, 1e-4, 1e-5)
    assert fallbacks == 2


@pytest.mark.parametrize("pinning", [{"OMP_PROC_BIND": "true"}, {"KMP_AFFINITY": "compact"}])
def test_openmps_pinning_confines_neither_the_count_nor_the_helpers(pinning):
    source = """
        import os
        cpus = os.sched_getaffinity(0)
        import paddle
        x = paddle.ones([600, 600])
        x @ x
        import sotjit
        before = set(os.listdir("/proc/self/task"))
        sotjit.symbolic_translate(lambda x: x.sin() + 1)(x)
        (helper,) = set(os.listdir("/proc/self/task")) - before
        print(sotjit.host.system.physical_cores(), os.sched_getaffinity(int(helper)) == cpus)
    """
    expected = f"{sotjit.host.system.physical_cores()} True"
    assert run(source, SOTJIT_NUM_THREADS="2", **pinning) == expected


def test_a_paddle_without_onednn():
    """The wheel for 64-bit ARM is one."""
    save(nn.Linear(3, 2), InputSpec([None, 3]))
    source = """
        import paddle
        Config = paddle.inference.Config
        for name in [name for name in vars(Config) if "onednn" in name or "mkldnn" in name]:
            delattr(Config, name)
        import sotjit
        sotjit.install()
        config = Config("model/inference.json", "model/inference.pdiparams")
        paddle.inference.create_predictor(config).run([paddle.ones([2, 3])])
        print(sotjit.stats().graphs)
    """
    assert run(source) == "1"


def test_dtypes_of_the_old_ir():
    def function(x):
        return (x * 2).astype("int64") + 1, x.dtype, x.dtype == paddle.float32

    compiled, x = symbolic_translate(function), paddle.ones([3])
    for is_pir in (True, False, False, True):
        paddle.set_flags({"FLAGS_enable_pir_api": is_pir})
        try:
            found, expected = compiled(x), function(x)
            assert found[0].tolist() == expected[0].tolist() and found[1:] == expected[1:]
        finally:
            paddle.set_flags({"FLAGS_enable_pir_api": True})
    counts = sotjit.stats()
    assert (counts.graphs, counts.eager_ops, counts.fallbacks) == (2, 0, 0)


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "bfloat16", "complex64"])
def test_a_tensor_lends_a_writable_array_on_any_numpy(dtype):
    tensor = paddle.arange(6).reshape([2, 3]).astype(dtype)[1]
    expected, address = tensor.numpy(), tensor.data_ptr()
    array = zero_copy.array_on(tensor)
    del tensor
    assert array.flags.writeable and array.ctypes.data == address
    np.testing.assert_array_equal(array, expected, strict=True)
