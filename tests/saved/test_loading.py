"""`sotjit.load`: its paths, its inputs, its errors and its cache."""

import json
import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle.base import core
from saved.exporting import (
    Wrapped,
    assert_close,
    config_for,
    normal,
    predict,
    save,
    save_legacy,
    small,
)

import sotjit

IMAGE = normal(2, 3, 4, 6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small(tmp_path_factory.mktemp("模型 one"))


@pytest.fixture(scope="module")
def expected(folder):
    return predict(core.create_predictor(config_for(folder)), IMAGE)


@pytest.fixture
def copy(folder, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path


@pytest.mark.parametrize("name", ["", "inference", "inference.json", "inference.pdiparams"])
def test_each_way_to_name_a_model(folder, expected, name):
    assert_close(sotjit.load(str(folder / name))(IMAGE), expected)


def test_arrays_give_arrays_and_tensors_give_tensors(folder, expected):
    model = sotjit.load(folder)
    assert {type(y) for y in model(image=IMAGE)} == {np.ndarray}
    assert all(y.flags.writeable and y.flags.c_contiguous for y in model(IMAGE))
    tensors = model(paddle.to_tensor(IMAGE, stop_gradient=False))
    assert all(type(y) is paddle.Tensor and y.stop_gradient for y in tensors)
    assert_close([y.numpy() for y in tensors], expected)


@pytest.mark.parametrize(
    "unusual",
    [
        np.asfortranarray,
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: np.frombuffer(x.tobytes(), "float32").reshape(x.shape),
        lambda x: np.frombuffer(bytearray(b"1" + x.tobytes()), "float32", offset=1).reshape(
            x.shape
        ),
        lambda x: x.astype(">f4"),
        lambda x: paddle.to_tensor(x.transpose().copy()).transpose([3, 2, 1, 0]),
    ],
)
def test_strided_read_only_and_unaligned_inputs(folder, expected, unusual):
    assert_close([np.array(y) for y in sotjit.load(folder)(unusual(IMAGE))], expected)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "words"),
    [
        ((), {}, TypeError, "lacks the input 'image'"),
        ((), {"x": IMAGE}, TypeError, "has no input 'x'; its inputs are 'image'"),
        ((IMAGE,), {"image": IMAGE}, TypeError, "'image' twice"),
        ((IMAGE, IMAGE), {}, TypeError, "got 2 inputs"),
        ((IMAGE.tolist(),), {}, TypeError, "'image' must be a NumPy array or a tensor, not list"),
        ((IMAGE.astype(float),), {}, TypeError, r"'image'.* must be float32\[\?, 3.*not float64"),
        (
            (IMAGE[0],),
            {},
            ValueError,
            r"image of shape \[3, 4, 6\] \(the input 'image' is saved as",
        ),
        ((IMAGE[:, :2],), {}, ValueError, r"image of shape \[2, 2, 4, 6\] \(the input"),
        ((IMAGE[..., :5],), {}, ValueError, r"cannot run on image of shape \[2, 3, 4, 5\]"),
    ],
)
def test_a_wrong_input_is_named_and_does_no_harm(folder, expected, args, kwargs, error, words):
    model = sotjit.load(folder)
    with pytest.raises(error, match=words):
        model(*args, **kwargs)
    assert_close(model(IMAGE), expected)


def test_an_index_out_of_range_is_an_error(tmp_path):
    save(paddle.nn.Embedding(5, 2), tmp_path, paddle.static.InputSpec([None], "int64", "ids"))
    (model := sotjit.load(tmp_path))(np.array([1, 4]))
    for index in (10**9, -(10**9)):
        with pytest.raises(ValueError, match="cannot run on ids .* out of range"):
            model(np.array([1, index]))


def test_too_few_rows_to_unbind_are_an_error(tmp_path):
    save(Wrapped(lambda m, x: paddle.unbind(x)), tmp_path, [2, 3])
    with pytest.raises(ValueError, match="unbind gives 1 results, not 2"):
        sotjit.load(tmp_path)(normal(1, 3))


def test_missing_files_are_named(copy):
    with pytest.raises(FileNotFoundError, match="No saved model.*nowhere"):
        sotjit.load(copy / "nowhere")
    (copy / "inference.pdiparams").rename(copy / "other.pdiparams")
    with pytest.raises(FileNotFoundError, match="weights are missing.*inference.pdiparams"):
        sotjit.load(copy / "inference")
    (copy / "inference.pdiparams").touch()
    with pytest.raises(ValueError, match=r"several models \(inference, other\)"):
        sotjit.load(copy)


@pytest.mark.parametrize("suffix", [".json", ".pdiparams"])
@pytest.mark.parametrize("length", [0, 10, 30, 700, -9, -1])
def test_a_cut_file_is_named(copy, suffix, length):
    (file := copy / f"inference{suffix}").write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"inference{suffix} (is not a whole|does not hold)"):
        sotjit.load(copy)


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_cut_old_program_is_named(tmp_path, length):
    def build():
        return [x := paddle.static.data("x", [None, 3])], [paddle.static.nn.fc(x, 2)]

    file = save_legacy(build, tmp_path) / "inference.pdmodel"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match="inference.pdmodel is not a whole Paddle model"):
        sotjit.load(tmp_path)


def test_the_weights_of_another_model_are_refused(tmp_path):
    ours, other = (save(paddle.nn.Linear(4, n), tmp_path / str(n), [None, 4]) for n in (3, 2))
    (other / "inference.pdiparams").replace(ours / "inference.pdiparams")
    with pytest.raises(ValueError, match=r"is float32\[2\], but the model needs float32\[3\]"):
        sotjit.load(ours)


def test_names_in_a_file_stay_text(copy, expected):
    name, file = "x); raise SystemExit #\n'\"{0}", copy / "inference.json"
    file.write_text(file.read_text().replace('"image"', json.dumps(name)))
    assert_close(sotjit.load(copy)(**{name: IMAGE}), expected)
    layer = paddle.jit.load(str(copy / "inference"))
    got = sotjit.symbolic_translate(layer, full_graph=True)(paddle.to_tensor(IMAGE))
    assert_close([y.numpy() for y in got], expected)


def test_a_second_process_translates_nothing_and_sees_new_weights(copy, tmp_path_factory):
    script = (
        "import sys, numpy, sotjit; from sotjit.backends.native.llvm import objects;"
        "y = sotjit.load(sys.argv[1])(numpy.ones([3, 3, 8, 2], 'float32'))[1];"
        "n = sotjit.stats(); print(n.translations, objects.compile_count(), n.graphs, *y.flat)"
    )
    sotjit.load(copy)(np.zeros([3, 3, 8, 2], "float32"))
    other = small(tmp_path_factory.mktemp("other"), seed=1)
    (other / "inference.pdiparams").replace(copy / "inference.pdiparams")
    done = subprocess.run([sys.executable, "-c", script, copy], capture_output=True, text=True)
    translations, compiles, graphs, *numbers = map(float, done.stdout.split())
    assert (translations, compiles, graphs) == (0, 0, 1), done.stderr
    wanted = predict(core.create_predictor(config_for(copy)), np.ones([3, 3, 8, 2], "float32"))
    np.testing.assert_allclose(numbers, wanted[1].ravel(), atol=1e-4)


def test_a_changed_program_or_a_damaged_entry_is_translated_again(copy, empty_cache):
    def translations():
        sotjit.reset()
        wanted = predict(core.create_predictor(config_for(copy)), IMAGE)
        assert_close(sotjit.load(copy / "inference")(IMAGE), wanted)
        return sotjit.stats().translations

    assert (translations(), translations()) == (1, 0)
    file, before = copy / "inference.json", os.stat(copy / "inference.json")
    file.write_text(file.read_text().replace("1.relu", "1.tanh"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert translations() == 1
    for entry in empty_cache.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert (translations(), translations()) == (1, 0)
