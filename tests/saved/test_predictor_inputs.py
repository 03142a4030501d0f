"""The predictor takes whatever Paddle's takes. Each test does the same with both."""

import contextlib
import gc
import os
import shutil
import tempfile
import warnings
import weakref
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import inference, nn
from paddle.base import core
from paddle.inference import PredictorPool as EarlyPool
from paddle.inference import create_predictor as imported_early
from paddle.static import InputSpec
from saved import exporting
from saved.exporting import Wrapped, assert_close, config_for, normal, predict, save

import sotjit


@pytest.fixture(autouse=True)
def installed():
    sotjit.install()
    sotjit.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", sotjit.SotjitWarning)
        yield
    sotjit.uninstall()


class Difference(nn.Linear):
    def forward(self, b, a, unused):
        y = super().forward(b) - 2 * a
        return y, y


def old_difference():
    b, a, unused = (paddle.static.data(name, [1, 3]) for name in ("b", "a", "unused"))
    return [b, a, unused], [paddle.static.nn.fc(b, 3, name="fc") - 2 * a]


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    specs = [InputSpec([1, 3], name=name) for name in ("b", "a", "unused")]
    folder = tmp_path_factory.mktemp("new")
    paddle.jit.save(Difference(3, 3), f"{folder}/inference", specs, skip_prune_program=True)
    return folder


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return exporting.save_legacy(
        old_difference, tmp_path_factory.mktemp("old"), skip_prune_program=True
    )


@pytest.fixture(params=["new", "old"])
def folder(request):
    return request.getfixturevalue(request.param)


def both(folder):
    return inference.create_predictor(config_for(folder)), core.create_predictor(config_for(folder))


def answer(predictor, **arrays):
    for name, array in arrays.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    return [predictor.get_output_handle(x).copy_to_cpu() for x in predictor.get_output_names()]


@contextlib.contextmanager
def one_warning(words):
    with pytest.warns(sotjit.SotjitWarning, match=words) as caught:
        yield
    (filename,) = (x.filename for x in caught if x.category is sotjit.SotjitWarning)
    assert Path(filename).parent == Path(__file__).parent
    assert sotjit.stats().fallbacks == 1


def test_other_sizes_compile_once_and_an_unused_input_may_be_left_unfed(folder):
    ours, paddles = both(folder)
    for rows in (2, 5, 3, 7):
        arrays = dict(b=normal(rows, 3), a=normal(rows, 3, seed=1))
        assert_close(answer(ours, **arrays), answer(paddles, **arrays))
    assert sotjit.stats().graphs == 1
    assert_close(sotjit.load(folder)(**arrays), answer(paddles))


@pytest.mark.parametrize("shape", [(3,), (2, 4, 3), (0, 3)])
def test_other_ranks_and_empty_arrays(new, shape):
    ours, paddles = both(new)
    arrays = dict(b=normal(*shape), a=normal(3), unused=np.array([True]))
    assert_close(answer(ours, **arrays), answer(paddles, **arrays))


def test_inputs_stay_set_and_a_smaller_shape_takes_the_first_elements(folder):
    def story(predictor):
        results = answer(predictor, b=normal(4, 3), a=normal(1, 3))
        results += answer(predictor, a=normal(1, 3, seed=1))
        predictor.get_input_handle("b").reshape(np.array([2, 3]))
        return [*results, *answer(predictor), predictor.get_output_handle("b").copy_to_cpu()]

    assert_close(*map(story, both(folder)))


def test_a_fresh_handle_has_paddles_shape_and_type(folder):
    def facts(predictor):
        names = [*predictor.get_input_names(), *predictor.get_output_names()]
        return [(x.shape(), x.type(), x.lod()) for x in map(predictor.get_input_handle, names)]

    ours, paddles = map(facts, both(folder))
    assert ours == paddles


@pytest.mark.parametrize("dtype", "bool int16 uint16 uint32 uint64 >i8 float16 >f4 float64".split())
@pytest.mark.parametrize("step", [1, 2])
def test_a_handle_widens_arrays_as_paddles_does(new, dtype, step):
    (array := np.arange(6).astype(dtype)[::step]).flags.writeable = False
    predictors = both(new)  # Paddle's handle must not outlive its predictor.
    ours, paddles = (predictor.get_input_handle("a") for predictor in predictors)
    for handle in (ours, paddles):
        handle.copy_from_cpu(array)
    assert ours.type() == paddles.type()
    assert_close([ours.copy_to_cpu()], [paddles.copy_to_cpu()])


@pytest.mark.parametrize("names", [("a", "b", "unused"), ("x", "y", "z"), ("x", "unused", "a")])
def test_run_goes_by_names_and_then_by_position(folder, names):
    def story(predictor):
        tensors = [paddle.to_tensor(normal(2, 3, seed=k)) for k in range(3)]
        for tensor, name in zip(tensors, names):
            tensor.name = name
        results = predictor.run(tensors)
        return [x.name for x in results], [x.numpy() for x in results] + answer(predictor)

    (names_given, arrays), (names_wanted, expected) = map(story, both(folder))
    assert names_given == names_wanted
    assert_close(arrays, expected)


def test_a_shared_tensor_is_read_at_each_run_and_outputs_share_nothing(new):
    def story(predictor):
        predictor.get_input_handle("b").share_external_data(shared := paddle.ones([2, 3]))
        first = answer(predictor, a=normal(3))
        first[0] += 1
        shared.scale_(3.0)
        return first + answer(predictor)

    assert_close(*map(story, both(new)))


@pytest.mark.parametrize(("declared", "given"), [("int32", "int64"), ("int64", "int32")])
def test_indices_of_the_other_integer_type_are_compiled(tmp_path, declared, given):
    def lookups(m, at):
        return (
            paddle.gather(m.table, at),
            F.embedding(at.unsqueeze(0), m.table),
            at.reshape([-1, 1]),
        )

    ours, paddles = both(
        save(Wrapped(lookups, table=normal(4, 2)), tmp_path, InputSpec([1], declared))
    )
    assert_close(predict(ours, at := np.array([3, 0], given)), predict(paddles, at))
    assert sotjit.stats().graphs == 1


@pytest.mark.parametrize(("declared", "given"), [("int64", "int32"), ("float32", "float64")])
def test_a_dtype_that_paddle_refuses_gives_its_kind_of_error(tmp_path, declared, given):
    ours, paddles = both(save(Wrapped(lambda m, x: x * x), tmp_path, InputSpec([2], declared, "x")))
    for predictor, words in ((paddles, None), (ours, f"'x'.* must be {declared}")):
        with pytest.raises(ValueError, match=words):
            predict(predictor, np.ones(2, given))
    assert_close(predict(ours, np.ones(2, declared)), [np.ones(2, declared)])


def test_paddle_gets_the_calls_that_only_it_takes_even_once_the_files_are_gone(tmp_path):
    model = Wrapped(lambda m, x: (x.reshape([-1]), m.table + 1), table=normal(3))
    ours, paddles = both(save(model, tmp_path / "model", [2, 2]))
    shutil.rmtree(tmp_path / "model")
    with one_warning("must be float32"):
        for dtype in ("float64", "int64", "float32", "float64", "float32"):
            array = np.arange(4, dtype=dtype).reshape(2, 2)
            assert_close(predict(ours, array), predict(paddles, array))
    assert (sotjit.stats().graphs, sotjit.stats().cache_hits) == (1, 1)


def test_a_lod_and_the_handle_of_a_weight_come_from_paddle(old):
    def story(predictor):
        predictor.get_input_handle("b").set_lod([[0, 1, 3]])
        results = answer(predictor, b=normal(3, 3), a=normal(3, 3))
        lod = predictor.get_output_handle(predictor.get_output_names()[0]).lod()
        return [*results, np.array(lod), predictor.get_output_handle("fc.w_0").copy_to_cpu()]

    with one_warning("LoD"):
        assert_close(*map(story, both(old)))


def test_a_detector_compiles_once_for_all_batch_sizes(tmp_path):
    ours, paddles = both(
        save(nn.Sequential(nn.Conv2D(4, 4, 1), nn.ChannelShuffle(2)), tmp_path, [None, 4, 2, 2])
    )
    for image in (normal(k, 4, 2, 2) for k in range(2, 7)):
        assert_close(predict(ours, image), predict(paddles, image))
    assert sotjit.stats().graphs == 1


def test_a_convolution_times_infinity_is_infinite(tmp_path):
    model = Wrapped(lambda m, x: m.conv(x) * float("inf"), conv=nn.Conv2D(2, 2, 3))
    ours = inference.create_predictor(config_for(save(model, tmp_path, [1, 2, 3, 3])))
    expected = model(paddle.to_tensor(image := normal(1, 2, 3, 3))).numpy()
    np.testing.assert_array_equal(predict(ours, image)[0], expected)
    assert np.isinf(expected).all()


def test_in_static_mode(folder):
    def story(predictor):
        (dense := core.DenseTensor()).set(normal(2, 3), core.CPUPlace())
        predictor.get_input_handle("b").share_external_data(dense)
        results = answer(predictor, a=normal(1, 3))
        predictor.get_input_handle("b").reshape([1, 3])
        predictor.register_output_hook(lambda *arguments: None)
        return results + answer(predictor)

    with exporting.static_mode(), one_warning("hooks"):
        assert_close(*map(story, both(folder)))


def test_factories_that_were_imported_by_name_give_instances_of_paddles_classes(new):
    pool = EarlyPool(config_for(new), 2)
    assert isinstance(pool, core.PredictorPool) and isinstance(pool, inference.PredictorPool)
    for predictor in (imported_early(config_for(new)), pool.retrieve(1)):
        assert isinstance(predictor, inference.Predictor)
        assert isinstance(predictor.get_input_handle("a"), inference.Tensor)
        for _ in range(2):
            answer(predictor, b=normal(1, 3), a=normal(1, 3))
    assert sotjit.stats().cache_hits == 2
    sotjit.uninstall()
    assert (imported_early, EarlyPool) == (core.create_predictor, core.PredictorPool)


def test_each_way_to_name_the_files(new, old, tmp_path):
    def by_setters(config, program, weights):
        config.set_prog_file(program)
        config.set_params_file(weights)

    shutil.copy(old / "inference.pdmodel", tmp_path / "__model__")
    shutil.copy(old / "inference.pdiparams", tmp_path / "__params__")
    oldest = str(tmp_path / "__model__"), str(tmp_path / "__params__")
    newest = str(new / "inference.json"), str(new / "inference.pdiparams")
    arrays = dict(b=normal(1, 3), a=normal(1, 3))
    for paths, folder in ((oldest, old), (newest, new)):
        expected = answer(core.create_predictor(config_for(folder)), **arrays)
        for name_files in (by_setters, inference.Config.set_model):
            name_files(config := inference.Config(), *paths)
            assert_close(answer(inference.create_predictor(config), **arrays), expected)
    by_prefix = inference.Config(str(new), "inference")
    assert_close(answer(inference.create_predictor(by_prefix), **arrays), expected)
    assert sotjit.stats().native_ops


def test_the_optimised_model_is_saved_if_the_config_asks(new, tmp_path):
    (config := config_for(shutil.copytree(new, tmp_path / "copy"))).enable_save_optim_model(True)
    answer(inference.create_predictor(config), b=normal(1, 3), a=normal(1, 3))
    assert (tmp_path / "copy/_optimized.json").exists() and sotjit.stats().graphs == 1


def test_a_config_that_uses_the_optimised_model(old, tmp_path):
    copy = shutil.copytree(old, tmp_path / "copy")

    def serve(create):
        config = inference.Config(f"{copy}/inference.pdmodel", f"{copy}/inference.pdiparams")
        config.use_optimized_model(True)
        return answer(create(config), b=normal(1, 3), a=normal(1, 3))

    expected = serve(core.create_predictor)
    assert_close(serve(inference.create_predictor), expected)
    assert sotjit.load(copy).name.endswith("inference.pdmodel") and sotjit.stats().graphs
    (copy / "inference.pdiparams").unlink()
    with one_warning("optimized model"):
        assert_close(serve(inference.create_predictor), expected)


def test_a_path_that_is_not_utf8(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / os.fsdecode("模型 1".encode("gbk")))
    program = copy / Path(config_for(folder).prog_file()).name
    config = inference.Config(bytes(program), bytes(copy / "inference.pdiparams"))
    arrays = dict(b=normal(1, 3), a=normal(1, 3))
    expected = answer(core.create_predictor(config_for(folder)), **arrays)
    assert_close(answer(inference.create_predictor(config), **arrays), expected)
    assert_close(sotjit.load(copy)(**arrays), expected)


def test_a_folder_with_a_new_program_and_a_file_for_each_weight(new, tmp_path):
    shutil.copy(new / "inference.json", tmp_path / "__model__.json")
    model, arrays = sotjit.load(new), dict(b=normal(1, 3), a=normal(1, 3))
    for name, weight in zip(model.program.weights, model.weights()):
        core.save_func(weight.get_tensor(), name, str(tmp_path / name), True, False)
    expected = answer(core.create_predictor(inference.Config(str(tmp_path))), **arrays)
    ours = inference.create_predictor(inference.Config(str(tmp_path)))
    assert_close(answer(ours, **arrays), expected)
    assert_close(sotjit.load(tmp_path)(**arrays), expected)


@pytest.mark.parametrize(
    "names",
    [
        ("__model__", "params"),
        ("model", "params"),
        ("m.pdmodel", "m.pdiparams", "._m.pdmodel", "._m.pdiparams"),
    ],
)
def test_load_finds_the_model_in_a_folder(names, old, tmp_path):
    for name, suffix in zip(names, ("pdmodel", "pdiparams") * 2):
        shutil.copy(old / f"inference.{suffix}", tmp_path / name)
    arrays = dict(b=normal(1, 3), a=normal(1, 3))
    expected = answer(core.create_predictor(config_for(old)), **arrays)
    for path in (tmp_path, tmp_path / names[0]):
        assert_close(sotjit.load(path)(**arrays), expected)


def test_a_model_in_memory_where_nothing_may_be_written(old, tmp_path, monkeypatch):
    program, weights = ((old / f"inference.{x}").read_bytes() for x in ("pdmodel", "pdiparams"))
    (config := inference.Config()).set_model_buffer(program, len(program), weights, len(weights))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with one_warning("cannot unpack"):
        predictor = inference.create_predictor(config)
    arrays = dict(b=normal(1, 3), a=normal(1, 3))
    assert_close(answer(predictor, **arrays), answer(both(old)[1], **arrays))


def test_a_dropped_predictor_frees_its_weights_at_once(folder):
    predictor = inference.create_predictor(config_for(folder))
    answer(predictor, b=normal(4, 3), a=normal(4, 3))
    gc.collect()
    gc.disable()
    try:
        weights = list(map(weakref.ref, predictor._model.weights()))
        del predictor
        assert weights and all(weight() is None for weight in weights)
    finally:
        gc.enable()
