"""What is peculiar to old programs, and those that only Paddle's own predictor runs."""

import numpy as np
import paddle
import pytest
from paddle.base.proto import framework_pb2 as pb
from saved.exporting import assert_close, normal
from saved.legacy.trial import assert_compiled, assert_same, ours
from saved.legacy.writing import OldProgram, Typed, answers, config_of, stored

import sotjit

SQUARE = np.float32([[1, 2], [4, 8]])
ONE = Typed("LONGS", longs=[1])


def cases(table):
    def enter(build):
        table[build.__name__] = build
        return build

    return enter


def written(build, folder):
    program = OldProgram()
    outputs = build(program)
    return program.fetch(*np.ravel(outputs)).save(folder), program.feeds


def batch_norm(p, x, **attributes):
    reads = {name: p.weight(np.float32([1, 2])) for name in ("Scale", "Bias", "Mean", "Variance")}
    writes = {name: p.variable() for name in ("Y", "SavedMean", "SavedVariance", "ReserveSpace")}
    writes |= {"MeanOut": reads["Mean"], "VarianceOut": reads["Variance"]}
    p.op("batch_norm", reads | {"X": x}, writes, **attributes)
    return writes


def detections(p, threshold):
    reads = {"BBoxes": p.input(np.sort(normal(2, 5, 4))), "Scores": p.input(normal(2, 3, 5))}
    return p.op("multiclass_nms", reads, score_threshold=threshold, nms_top_k=4, keep_top_k=4)


def only_if(p, flag, reads, outputs, build):
    reads = {"Cond": p.input(np.array([flag])), "Input": reads}
    writes = {"Out": outputs, "Scope": p.variable(kind=pb.VarType.STEP_SCOPES)}
    p.op("conditional_block", reads, writes, sub_block=p.nested(build), is_scalar_condition=True)


COMPILED = {}
compiled = cases(COMPILED)


@compiled
def an_attribute_that_came_later_is_missing(p):
    writes = {"Out": p.variable(), "OutScale": p.variable()}
    x = p.op("fake_quantize_dequantize_abs_max", {"X": p.input(normal(4))}, writes, bit_length=8)
    return p.op("round", {"X": p.op("scale", {"X": x}, scale=9.0)})


@compiled
def an_attribute_that_paddle_has_dropped(p):
    return p.op("relu", {"X": p.input(SQUARE)}, fuse_brelu_threshold=6.0, out_threshold=2.0)


@compiled
def flatten2_and_an_op_after_it(p):
    writes = {"Out": p.variable(), "XShape": p.variable()}
    return p.op("tanh", {"X": p.op("flatten2", {"X": p.input(normal(1, 2, 2))}, writes, axis=1)})


@compiled
def reduce_all_wins_over_the_axes(p):
    return p.op("reduce_sum", {"X": p.input(SQUARE)}, dim=[0], reduce_all=True, keep_dim=True)


@compiled
def the_smaller_operand_comes_first(p):
    return p.op("elementwise_sub", {"X": p.weight(SQUARE[0]), "Y": p.input(SQUARE)}, axis=0)


@compiled
def a_declared_rank_is_wrong(p):
    x = p.op("tanh", {"X": p.input(normal(2, 2, 2))}, {"Out": p.variable(shape=[2, 2])})
    return p.op("elementwise_add", {"X": x, "Y": p.weight(SQUARE[0])}, axis=1)


@compiled
def left_in_training_mode(p):
    return batch_norm(p, p.input(SQUARE), is_test=False)["Y"]


@compiled
def an_attribute_is_a_variable(p):
    axis = Typed("VARS", vars_name=[p.input(np.int64([1]))])
    return p.op("reduce_sum", {"X": p.input(SQUARE)}, dim=axis)


@compiled
def an_input_is_overwritten(p):
    x = p.op("assign", {"X": p.input(SQUARE)})
    before = p.op("assign", {"X": x})
    return before, p.op("elementwise_mul", {"X": x, "Y": x}, {"Out": x})


@compiled
def a_persistable_is_set_before_it_is_read(p):
    kept = p.op("tanh", {"X": p.input(SQUARE)}, {"Out": p.weight(SQUARE)})
    return p.op("scale", {"X": kept}, scale=2.0)


@compiled
def a_block_hides_an_outer_variable(p):
    x, y = p.input(SQUARE), p.variable()
    outer = p.op("tanh", {"X": x})

    def build():
        p.op("assign", {"X": p.op("sin", {"X": x}, {"Out": p.variable(name=outer)})}, {"Out": y})

    only_if(p, True, [x], [y], build)
    return outer, y


@compiled
def a_resize_has_both_a_size_and_a_factor(p):
    reads = {"X": p.input(normal(1, 2, 8, 6)), "OutSize": p.input(np.int32([6, 11]))}
    return p.op("bilinear_interp_v2", reads, scale=[2.0, 0.5], align_corners=False, align_mode=0)


@compiled
def a_split_has_a_negative_axis(p):
    parts = {"Out": [p.variable(), p.variable()]}
    return p.op("split", {"X": p.input(normal(2, 3))}, parts, sections=[1, 2], axis=-1)


@compiled
def detections_keep_their_lod(p):
    return p.op("scale", {"X": detections(p, 0.1)})


@compiled
def no_detections_are_minus_one(p):
    return detections(p, 99.0)


@pytest.mark.parametrize("name", COMPILED)
def test_it_is_compiled_and_right(name, tmp_path):
    paths, feeds = written(COMPILED[name], tmp_path)
    assert_compiled(paths, [feeds, feeds])


REFUSED = {}


def refused(reason):
    return lambda build: REFUSED.setdefault(reason, build)


@refused("the old op lrn")
def _(p):
    return p.op(
        "lrn", {"X": p.input(normal(1, 5, 2, 2))}, {"Out": p.variable(), "MidOut": p.variable()}
    )


@refused("the old op im2sequence")
def _(p):
    rows = p.op("im2sequence", {"X": p.input(normal(2, 1, 2, 4))}, kernels=[2, 2], strides=[2, 2])
    return p.op("tanh", {"X": rows})


@refused("a LoD that is made inside")
def _(p):
    return p.op("tanh", {"X": detections(p, 0.1)})


@refused("'NHWC' for the attribute data_format")
def _(p):
    return p.op(
        "transpose", {"X": p.input(normal(1, 2, 3, 4))}, axis=[0, 1, 3, 2], data_format="NHWC"
    )


@refused("True for the attribute trainable_statistics")
def _(p):
    return batch_norm(p, p.input(SQUARE), is_test=True, trainable_statistics=True)["Y"]


@refused("True for the attribute use_mkldnn")
def _(p):
    return p.op("relu", {"X": p.input(SQUARE)}, use_mkldnn=True)


@refused("a result that layer_norm keeps")
def _(p):
    writes = {"Mean": p.variable(), "Y": p.variable(), "Variance": p.variable()}
    return p.op("layer_norm", {"X": p.input(SQUARE)}, writes)


@refused("changes its weight")
def _(p):
    total = p.weight(SQUARE)
    p.op("elementwise_add", {"X": total, "Y": p.input(SQUARE)}, {"Out": total})
    return p.op("assign", {"X": total})


@refused("shares its memory")
def _(p):
    x = p.op("tanh", {"X": p.input(SQUARE)})
    shared = p.op("share_data", {"X": x})
    p.op("scale", {"X": x}, {"Out": x}, scale=2.0)
    return x, shared


@refused("what its op uniform_random draws")
def _(p):
    noise = p.op("uniform_random", {}, shape=ONE, seed=3)
    return p.op("elementwise_add", {"X": p.input(SQUARE), "Y": noise})


@refused("in training mode, inside a block")
def _(p):
    x, y = p.input(SQUARE), p.variable()
    writes = {"Out": y, "Mask": p.variable("uint8")}
    only_if(p, True, [x], [y], lambda: p.op("dropout", {"X": x}, writes, fix_seed=True, seed=3))
    return y


@refused(r"is float32\[2, 2\], but the model needs float32\[4\]")
def _(p):
    return p.op("elementwise_add", {"X": p.input(SQUARE), "Y": p.weight(SQUARE, shape=[4])})


def assert_given_to_paddle(paths, feeds, reason, passes=True):
    reference = paddle.inference.create_predictor(config_of(*paths, passes=passes))
    with pytest.warns(sotjit.SotjitWarning, match=reason) as warnings:
        predictor = ours(config_of(*paths, passes=passes))
        for _ in range(2):
            assert_same(answers(predictor, feeds), answers(reference, feeds))
    assert len([each for each in warnings if each.category is sotjit.SotjitWarning]) == 1


@pytest.mark.parametrize("reason", REFUSED)
def test_paddle_runs_it_after_one_warning(reason, tmp_path):
    paths, feeds = written(REFUSED[reason], tmp_path)
    assert_given_to_paddle(paths, feeds, reason)
    with pytest.raises(NotImplementedError, match=reason):
        sotjit.load(tmp_path, full_graph="model needs" not in reason)
    if "model needs" in reason:  # To `load`, these are another model's weights.
        return
    reference, before = paddle.inference.create_predictor(config_of(*paths)), sotjit.stats()
    with pytest.warns(sotjit.SotjitWarning, match=reason) as warnings:
        model = sotjit.load(tmp_path)
        for _ in range(2):
            results = model(**feeds)
            answers(reference, feeds)
            handles = map(reference.get_output_handle, model.output_names)
            assert_close(results, [handle.copy_to_cpu() for handle in handles])
    assert len(warnings) == sotjit.stats().fallbacks - before.fallbacks == 1
    assert model.input_names == reference.get_input_names()


def test_a_loaded_model_keeps_its_state_through_a_failed_call(tmp_path):
    written(REFUSED["changes its weight"], tmp_path)
    with pytest.warns(sotjit.SotjitWarning):
        model = sotjit.load(tmp_path)
    model(SQUARE)
    with pytest.raises(ValueError):
        model(normal(3))
    assert_close(model(SQUARE), [3 * SQUARE])


def test_without_paddles_passes_training_mode_stays(tmp_path):
    assert_given_to_paddle(*written(left_in_training_mode, tmp_path), "its passes", passes=False)


def test_a_variable_that_no_branch_has_set_is_named(tmp_path):
    def build(p):
        x, y = p.input(SQUARE), p.variable(name="result")
        only_if(p, False, [x], [y], lambda: p.op("tanh", {"X": x}, {"Out": y}))
        return p.op("sin", {"X": y})

    _, feeds = written(build, tmp_path)
    with pytest.raises(ValueError, match="no op has set the variable 'result'"):
        sotjit.load(tmp_path, full_graph=True)(**feeds)


@pytest.fixture
def layer():
    p = OldProgram()
    p.weight(normal(3), "an unused one")
    x = p.op("mul", {"X": p.input(SQUARE), "Y": p.weight(normal(2, 3), "dense/weights")})
    return p.fetch(p.op("elementwise_add", {"X": x, "Y": p.weight(normal(3), "bias")}))


def test_a_folder_with_a_file_for_each_weight(layer, tmp_path):
    (tmp_path / "__model__").write_bytes(layer.desc.SerializeToString())
    (tmp_path / "dense").mkdir()
    for name, array in layer.weights.items():
        (tmp_path / name).write_bytes(stored(array))
    assert_compiled([tmp_path], [layer.feeds])
    (tmp_path / "bias").unlink()
    with pytest.raises(ValueError, match="has no file 'bias'"):
        sotjit.load(tmp_path)


@pytest.mark.parametrize("names", [("__model__", "__params__"), ("model", "params")])
def test_a_combined_file_of_any_name(layer, tmp_path, names):
    paths = [old.rename(tmp_path / new) for old, new in zip(layer.save(tmp_path), names)]
    assert_compiled(paths, [layer.feeds])


@pytest.mark.parametrize("name", ["", "__model__"])
def test_load_finds_the_oldest_names(layer, tmp_path, name):
    for old, new in zip(layer.save(tmp_path), ("__model__", "__params__")):
        old.rename(tmp_path / new)
    (result,) = sotjit.load(tmp_path / name)(SQUARE)
    np.testing.assert_allclose(result, SQUARE @ normal(2, 3) + normal(3), rtol=1e-5)
