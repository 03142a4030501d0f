"""Small quantized exports of each format, as Paddle's own tools write them.

`EXPORTS[name](folder)` writes one and gives the folder. Each takes one float32 image of the shape
[2, 3, 8, 8]. Pass `build=` to quantize another Layer, and `shape=` if its input differs.
"""

import functools
import warnings
from unittest import mock

import paddle
from paddle import nn, quantization
from paddle.base import core
from paddle.quantization.imperative import utils
from paddle.quantization.observers import AbsmaxObserver
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle.static import InputSpec
from paddle.static.quantization import PostTrainingQuantization
from saved.exporting import normal, static_mode

SHAPE = 3, 8, 8


def network():
    return nn.Sequential(
        *(nn.Conv2D(3, 16, 3, 2, 1), nn.BatchNorm2D(16), nn.ReLU()),
        *(nn.Conv2D(16, 16, 3, padding=1, groups=16), nn.Hardswish(), nn.Conv2D(16, 8, 1)),
        *(nn.Conv2DTranspose(8, 4, 2, 2), nn.Flatten(), nn.Linear(256, 10)),
    )


def exporter(write):
    """Gives `write` a new Layer, the path's prefix and the shape of one input."""

    def export(folder, build=network, shape=SHAPE, **options):
        paddle.seed(0)
        with warnings.catch_warnings(), paddle.utils.unique_name.guard():
            warnings.simplefilter("ignore")
            write(build, f"{folder}/inference", shape, **options)
        return folder

    return export


def old_format():
    return paddle.pir_utils.DygraphOldIrGuard()


def specs(shape, batch=None):
    return [InputSpec([batch, *shape], "float32", "x")]


def plain(array):
    return array.item() if array.size == 1 else array.tolist()


def calibrate(net, shape):
    with paddle.no_grad():
        for seed in range(2):
            net(paddle.to_tensor(normal(4, *shape, seed=seed)))
    net.eval()


@exporter
def trained(build, prefix, shape, **options):
    """Quantization-aware training, as PaddleSlim's `QAT` does it."""
    with old_format():
        options = {"weight_quantize_type": "channel_wise_abs_max"} | options
        tool = quantization.ImperativeQuantAware(**options)
        tool.quantize(net := build())
        calibrate(net, shape)
        # Paddle's own calls `float` on an array with one element, which NumPy no longer allows.
        with mock.patch.object(utils, "fp_numpy_to_naive", plain):
            tool.save_quantized_model(net, prefix, specs(shape))


@exporter
def post_training(build, prefix, shape, **options):
    """Post-training quantization of a saved model, as PaddleSlim's `quant_post_static` does it."""
    folder = prefix.rpartition("/")[0]
    names = {"model_filename": "inference.pdmodel", "params_filename": "inference.pdiparams"}
    with old_format():
        paddle.jit.save(build(), prefix, specs(shape))
        with static_mode(), paddle.static.scope_guard(core.Scope()):
            tool = PostTrainingQuantization(
                paddle.static.Executor("cpu"),
                folder,
                data_loader=lambda: [{"x": normal(4, *shape, seed=seed)} for seed in range(2)],
                batch_nums=2,
                algo="abs_max",
                **names | options,
            )
            tool.quantize()
            tool.save_quantized_model(folder, **names)


@exporter
def converted(build, prefix, shape, trains=False, converts=True, weights=True):
    """`paddle.quantization.QAT` or `PTQ`, which can write a `.json` file."""
    factory = FakeQuanterWithAbsMaxObserver() if trains else AbsmaxObserver()
    config = quantization.QuantConfig(factory, factory if weights else None)
    tool, net = (quantization.QAT if trains else quantization.PTQ)(config), build()
    if not trains:
        net.eval()
    calibrate(net := tool.quantize(net), shape)
    paddle.jit.save(tool.convert(net) if converts else net, prefix, specs(shape, 2))


def converted_to_old(folder, **options):
    with old_format():
        return converted(folder, **options)


# Paddle's predictor cannot run a `.json` file whose weights are quantized, so none is here.
EXPORTS = {
    "trained_linear": functools.partial(trained, onnx_format=True),
    "trained_fake": functools.partial(trained, onnx_format=False),
    "post_training_linear": functools.partial(post_training, onnx_format=True),
    "post_training_frozen": functools.partial(post_training, onnx_format=False),
    "post_training_frozen_by_tensor": functools.partial(
        post_training, onnx_format=False, weight_quantize_type="abs_max"
    ),
    "converted_old": converted_to_old,
    "trained_json": functools.partial(converted, trains=True, converts=False, weights=False),
    "converted_json": functools.partial(converted, weights=False),
}
