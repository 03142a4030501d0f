"""An export stands alone, runs on the machine that it meets, and refuses bad input."""

import concurrent.futures
import gc
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from saved.exporting import Small, assert_close, normal, small
from support.exports import exported, needs_avx512, package_in
from support.processes import in_a_fork

import sotjit
from sotjit import cli
from sotjit.backends.native import target
from sotjit.backends.native.runtime.registers import TYPES

SHAPES = (1, 3, 64, 64), (3, 3, 10, 38), (2, 3, 2, 2)
IMAGE = normal(2, 3, 48, 40)


@pytest.fixture(scope="module")
def model(folder):
    return package_in(folder).Model(threads=1)


@pytest.mark.parametrize("name", ["avx2", pytest.param("avx512", marks=needs_avx512)])
@pytest.mark.parametrize("threads", [1, 3])
def test_it_equals_the_jit_at_all_sizes(name, threads, saved, folder, monkeypatch):
    monkeypatch.setenv("SOTJIT_MAX_TARGET", name)
    model, loaded = package_in(folder).Model(threads=threads), sotjit.load(saved)
    assert (model.target, model.threads) == (name, threads)
    assert (model.input_names, model.output_names) == (loaded.input_names, loaded.output_names)
    assert (model.input_specs, model.output_specs) == (loaded.input_specs, loaded.output_specs)
    for shape in SHAPES:
        assert_close(model(image=normal(*shape)), loaded(normal(*shape)))


def test_it_needs_only_numpy_and_maps_its_weights(folder, model, tmp_path):
    shutil.copytree(folder, tmp_path / "renamed")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / part.name).symlink_to(part)
    script = """if True:
        import numpy, renamed
        model = renamed.Model()
        print(model(numpy.ones((1, 3, 4, 4), "float32"))[1].tolist(), model.threads > 0)
        print(*(line.split()[1] for line in open("/proc/self/maps") if "weights.bin" in line))
    """
    command = [sys.executable, "-E", "-S", "-c", script]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert printed == [f"{model(np.ones((1, 3, 4, 4), 'float32'))[1].tolist()} True", "r--s"]
    assert sorted(os.listdir(folder))[-3:] == ["libnet.so", "net.h", "weights.bin"]


def test_many_threads_a_fork_and_a_copy_share_it(folder):
    model = package_in(folder).Model(threads=2)
    images = [normal(1 + k % 3, 3, 64, 32 + 2 * k) for k in range(32)]
    expected = [*map(model, images)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal([*pool.map(model, images)], expected)
    np.testing.assert_equal(in_a_fork(lambda: model(images[5])[1]), expected[5][1])
    np.testing.assert_equal(pickle.loads(pickle.dumps(model))(images[5]), expected[5])


def test_outputs_outlive_the_model_and_any_layout_is_taken(folder, model):
    expected, image = model(IMAGE), np.asfortranarray(IMAGE).astype(">f4")
    image.flags.writeable = False
    rows = package_in(folder).Model(threads=1)(image)[0][1]
    gc.collect()
    model(IMAGE * 2)
    np.testing.assert_equal(rows, expected[0][1])
    assert rows.flags.writeable


@pytest.mark.parametrize(
    ("args", "kwargs", "kind", "message"),
    [
        (
            [IMAGE.astype("float64")],
            {},
            TypeError,
            r"must be float32\[\?, 3, \?, \?\], not float64",
        ),
        ([IMAGE.astype("uint32")], {}, TypeError, r"'image' must be float32.*, not uint32\[2, 3,"),
        ([IMAGE.tolist()], {}, TypeError, "must be a NumPy array, not list"),
        ([IMAGE[0]], {}, ValueError, r"must be float32\[\?, 3, \?, \?\], not float32\[3, 48, 40\]"),
        ([np.ones([1] * 12, "float32")], {}, ValueError, "not float32 of rank 12"),
        ([IMAGE[:, :2]], {}, ValueError, r"not float32\[2, 2, 48, 40\]"),
        ([IMAGE[:0]], {}, ValueError, "axis 0 of the input 'image' cannot have the size 0"),
        ([IMAGE[..., :7]], {}, ValueError, r"image = float32\[2, 3, 48, 7\]: the sizes do not fit"),
        ([], {}, TypeError, "lacks the input 'image'"),
        ([IMAGE] * 2, {}, TypeError, "got 2 inputs; its inputs are 'image'"),
        ([IMAGE], {"image": IMAGE}, TypeError, "got the input 'image' twice"),
        ([], {"x": IMAGE}, TypeError, "has no input 'x'"),
    ],
)
def test_a_bad_input_is_refused(args, kwargs, kind, message, model):
    with pytest.raises(kind, match=message):
        model(*args, **kwargs)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], r"is cut short: it has \d+ bytes, not \d+"),
        (lambda data: b"", "is cut short: it has 0 bytes"),
        (lambda data: data + b"\0", "is too long"),
        (lambda data: b"x" + data[1:], "is not a file of weights"),
        (lambda data: data[:8] + b"\x63" + data[9:], "is from another version"),
        (lambda data: data[:64] + data[64:][::-1], "is damaged"),
    ],
)
def test_damaged_weights_are_refused(damage, message, folder, tmp_path):
    weights = shutil.copytree(folder, tmp_path / "net") / "weights.bin"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(OSError, match=message):
        package_in(weights.parent).Model()


def test_a_cpu_that_is_too_old_is_refused(folder, monkeypatch):
    monkeypatch.setenv("SOTJIT_MAX_TARGET", "sse4")
    with pytest.raises(OSError, match="is too old for the model, which has code for avx512, avx2"):
        package_in(folder).Model()
    monkeypatch.setenv("SOTJIT_MAX_TARGET", "avx3")
    with pytest.raises(ValueError, match="cannot be 'avx3'; the valid values are sse4, avx2,"):
        package_in(folder).Model()
    with pytest.raises(ValueError, match="threads cannot be 0"):
        package_in(folder).Model(threads=0)


def test_the_command_replaces_an_export_whose_weights_then_do_not_fit(folder, tmp_path, capsys):
    other, copy = small(tmp_path / "saved", seed=1), shutil.copytree(folder, tmp_path / "net")
    flags = "--target", "sse4", "--shape", "2,3,48,40", "--static"
    assert cli.main(["export", str(other), "-o", str(copy), *flags]) == 0
    assert "libnet.so" in capsys.readouterr().out
    model = package_in(copy).Model()
    assert model.target == "sse4"
    assert_close(model(IMAGE), sotjit.load(other)(IMAGE))
    with pytest.raises(ValueError, match="no code was compiled for them"):
        model(IMAGE[:1])
    mixed = shutil.copytree(folder, tmp_path / "mixed")
    shutil.copy(copy / "weights.bin", mixed)
    with pytest.raises(OSError, match="has the weights of another export"):
        package_in(mixed).Model()
    assert cli.main(["export", str(other), "-o", str(other)]) == 2
    assert "It has files that are not an export's" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["mixed", "net", "saved"]


@needs_avx512
def test_a_machine_with_only_avx2_can_export_for_avx512(tmp_path, monkeypatch):
    features = "+sse4.1,+ssse3,+avx,+avx2,+fma,+f16c"
    paddle.seed(0)
    net = paddle.nn.Sequential(Small().first, paddle.nn.Conv2D(8, 32, 3), paddle.nn.Linear(38, 64))
    with monkeypatch.context() as patch:
        patch.setattr(
            target, "_host", lambda: (target.llvm.get_process_triple(), "x86-64-v3", features)
        )
        model = exported(net, tmp_path, [IMAGE], ["avx512"], weights="int8")
    assert model.target == "avx512"
    assert_close(model(IMAGE), [net(paddle.to_tensor(IMAGE)).numpy()], 0.03)


def test_names_are_only_data_and_dtypes_keep_their_numbers(tmp_path):
    name = "*/ \"); \\\n''' import os # %s%n \N{SNOWMAN}"
    dtypes = [x for x in TYPES if not x.startswith("complex") and x != "int16"]
    specs = [InputSpec([None], dtype, name + dtype) for dtype in dtypes]
    folder = tmp_path / "3 odd-name"
    sotjit.export(lambda *xs: {name: xs}, folder, specs, ["avx2"])
    model = package_in(folder).Model()
    assert model.input_names == [name + dtype for dtype in dtypes]
    assert [spec.dtype for spec in model.output_specs] == dtypes
    arrays = [np.arange(3).astype(x.replace("bfloat16", "uint16")) for x in dtypes]
    assert_close(model(*arrays), arrays, 0)
    with pytest.raises(ValueError, match="%s%n"):
        model(*(x[None] for x in arrays))
    for text in "__init__.py", "exported_3_odd_name.h":
        assert "import os #" not in (folder / text).read_text()
