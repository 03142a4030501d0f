"""`paddle.inference` after `install()`."""

import concurrent.futures

import numpy as np
import paddle
import paddle.inference
import pytest
from paddle.base import core
from saved.exporting import assert_close, config_for, normal, predict, save, save_legacy, small
from support import peaks

import sotjit
from sotjit.backends.native.runtime import threads
from sotjit.host import cores

IMAGE = normal(2, 3, 4, 6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def paddles(folder):
    return core.create_predictor(config_for(folder))


@pytest.fixture(autouse=True)
def installed():
    sotjit.install()
    sotjit.reset()
    yield
    sotjit.uninstall()


def create(folder):
    return paddle.inference.create_predictor(config_for(folder))


def is_paddles(predictor):
    return type(predictor) is core.PaddleInferPredictor


def test_it_has_the_whole_interface(folder, paddles):
    ours = create(folder)
    pairs = [(ours, paddles), (ours.get_input_handle("image"), paddles.get_input_handle("image"))]
    for own, other in pairs:
        assert {name for name in dir(other) if name[0] != "_"} <= set(dir(own))


def test_handles_behave_as_paddles(folder, paddles):
    def story(predictor):
        image, data = predictor.get_input_handle("image"), IMAGE.copy()
        outputs = [predictor.get_output_handle(name) for name in predictor.get_output_names()]
        image.reshape([7, 3, 2, 2])
        facts = [image.shape(), image.copy_from_cpu(data), image.shape(), image.type(), image.lod()]
        data[:] = 0
        facts += [predictor.run(), *((y.shape(), y.type()) for y in outputs)]
        outputs[0].copy_to_cpu()[:] = 0
        arrays = [y.copy_to_cpu() for y in (image, *outputs)]
        image.share_external_data(shared := paddle.to_tensor(IMAGE[:1] + 1))
        predictor.run()
        arrays += [y.copy_to_cpu() for y in outputs]
        arrays += [y.numpy() for y in predictor.run([shared.tile([2, 1, 1, 1])])]
        return [*facts, outputs[1].shape(), predictor.try_shrink_memory()], arrays

    (facts, arrays), (expected_facts, expected) = story(create(folder)), story(paddles.clone())
    assert facts == expected_facts
    assert_close(arrays, expected)
    assert sotjit.stats().native_ops > 15 and sotjit.stats().cache_hits >= 2


def test_it_stays_ours_after_uninstall_and_can_be_left_out(folder, paddles):
    ours = create(folder)
    sotjit.uninstall()
    assert is_paddles(create(folder)) and not is_paddles(ours.clone())
    assert_close(predict(ours, IMAGE), predict(paddles, IMAGE))
    sotjit.install(inference=False)
    assert is_paddles(create(folder))


def test_eight_threads_with_the_clones_of_a_pool(folder, paddles):
    pool = paddle.inference.PredictorPool(config_for(folder), 8)
    images = [[normal(1 + k % 3, 3, 20 + 2 * n, 40 - 2 * k) for n in range(12)] for k in range(8)]
    work = lambda k: [predict(pool.retrieve(k), image) for image in images[k]]
    with concurrent.futures.ThreadPoolExecutor(8) as callers:
        results = list(callers.map(work, range(8)))
    for image, got in zip(sum(images, []), sum(results, [])):
        assert_close(got, predict(paddles, image))
    assert sotjit.stats().graphs == 1
    with pytest.raises(ValueError, match="no predictor 8"):
        pool.retrieve(8)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_model_in_memory(tmp_path, is_old):
    def build():
        return [x := paddle.static.data("x", [None, 3])], [paddle.static.nn.fc(x, 2)]

    save_legacy(build, tmp_path) if is_old else save(paddle.nn.Linear(3, 2), tmp_path, [None, 3])
    files, config = config_for(tmp_path), paddle.inference.Config()
    program, weights = (open(x, "rb").read() for x in (files.prog_file(), files.params_file()))
    config.set_model_buffer(program, len(program), weights, len(weights))
    got = predict(paddle.inference.create_predictor(config), normal(4, 3))
    assert_close(got, predict(core.create_predictor(files), normal(4, 3)))
    assert sotjit.stats().native_ops >= 2


@pytest.mark.parametrize(("asked", "used"), [(None, 3), (1, 1), (2, 2), (1000, 1000)])
def test_the_configs_threads_win_up_to_the_cores(folder, monkeypatch, asked, used):
    monkeypatch.setenv("SOTJIT_NUM_THREADS", "3")
    config = config_for(folder)
    if asked:
        config.set_cpu_math_library_num_threads(asked)
        used = min(used, cores.usable())
    options = paddle.inference.create_predictor(config)._model._engine.options
    assert threads.count(options.threads) == used


def test_a_config_that_we_cannot_serve_gets_paddles_predictor(folder, paddles, tmp_path):
    (config := config_for(folder)).collect_shape_range_info(str(tmp_path / "ranges"))
    with pytest.warns(sotjit.SotjitWarning, match="the ranges of its shapes") as warnings:
        predictor = paddle.inference.create_predictor(config)
    assert is_paddles(predictor) and sotjit.stats().fallbacks == 1
    assert [each.filename for each in warnings] == [__file__]


def test_a_model_with_an_unknown_op_gets_paddles_predictor(tmp_path):
    def model(x):
        return paddle.static.Print(x) + 1

    with pytest.warns(sotjit.SotjitWarning, match="it has the op print"):
        predictor = create(save(model, tmp_path, [2]))
    assert is_paddles(predictor)
    assert_close(predict(predictor, normal(2)), [normal(2) + 1])


def test_a_hook_hands_the_model_to_paddle(folder, paddles):
    ours, seen = create(folder), []
    with pytest.warns(sotjit.SotjitWarning, match="hooks"):
        ours.register_output_hook(lambda op, name, tensor: seen.append(op))
    assert_close(predict(ours, IMAGE), predict(paddles, IMAGE))
    assert any("conv2d" in op for op in seen)


def test_mistakes_are_named(folder):
    ours = create(folder)
    with pytest.raises(RuntimeError, match="no input 'x', only 'image'"):
        ours.get_input_handle("x")
    with pytest.raises(ValueError, match="'image' has no data"):
        ours.run()
    with pytest.raises(ValueError, match="'image'.* not int32"):
        predict(ours, IMAGE.astype("int32"))
    ours.get_input_handle("image").reshape([9, 3, 64, 64])
    with pytest.raises(ValueError, match=r"reshaped to \[9, 3, 64, 64\]"):
        ours.run()
    config = paddle.inference.Config(str(folder / "inference.json"), "nowhere")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        paddle.inference.create_predictor(config)


def test_many_sizes_leave_no_more_memory_than_the_largest(folder):
    sotjit.reset()  # Also the pool's memory of earlier peaks.
    ours, sides = create(folder), np.random.default_rng(0).integers(20, 150, (150, 2)) * 2
    for _ in range(2):
        predict(ours, np.zeros((1, 3, 300, 300), "float32"))
    before = peaks.resident()
    for height, width in sides:
        predict(ours, np.zeros((1, 3, height, width), "float32"))
    assert peaks.resident() - before < 16
