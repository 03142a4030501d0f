"""Exports one of PaddleX's models, at its real size and with random weights, and its ONNX twin."""

import importlib
import os
import re
import sys
import tempfile
from collections.abc import Callable
from unittest import mock

import paddle
import paddle.nn.functional as F
import paddle2onnx
from paddle import Tensor, nn

from benchmarks.ocr import models

os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"


def read(net: nn.Layer, x: Tensor) -> Tensor:
    return net.head(net.model(x))


def classify(net: nn.Layer, x: Tensor) -> Tensor:
    features = net.act_fn(net.last_convolution(net.avg_pool(net.encoder(x))))
    return net.head(net.flatten(features)).softmax()


def unwarp(net: nn.Layer, x: Tensor) -> Tensor:
    resize = lambda image, size: F.interpolate(image, size, mode="bilinear", align_corners=True)
    grid = net.head(paddle.concat(net.backbone(resize(x, net.upsample_size)), 1))
    return F.grid_sample(x, resize(grid, x.shape[2:]).transpose([0, 2, 3, 1]), align_corners=True)


def score_boxes(net: nn.Layer, x: Tensor) -> Tensor:
    """The boxes' scores in order, as rounding may make boxes with like scores trade places."""
    boxes = net([paddle.full([1, 2], 800.0), x, paddle.ones([1, 2])])[0]
    return boxes[:, 1].sort()


# Each model's task and class in PaddleX, its settings, and its forward pass on tensors.
_LAYOUT = {"class_thresholds": [0.5] * 25, "class_order": [0] * 25}
BUILDS = {
    "PP-OCRv6_medium_det": ("text_detection", "PPOCRV6MediumDet", {}, read),
    "PP-OCRv6_small_rec": ("text_recognition", "PPOCRV6SmallRec", {}, read),
    "textline_orientation": ("image_classification", "PPLCNet", {"num_labels": 2}, classify),
    "UVDoc": ("image_unwarping", "UVDocNet", {}, unwarp),
    "PP-DocLayoutV2": ("object_detection", "PPDocLayoutV2", _LAYOUT, score_boxes),
    "PP-OCRv5_mobile_det": ("text_detection", "PPOCRV5MobileDet", {}, read),
    "PP-OCRv5_server_det": ("text_detection", "PPOCRV5ServerDet", {}, read),
    "PP-OCRv5_server_rec": ("text_recognition", "PPOCRV5ServerRec", {}, read),
}


class Wrapped(nn.Layer):
    def __init__(self, net: nn.Layer, run: Callable[[nn.Layer, Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.run = net, run

    def forward(self, x: Tensor) -> Tensor:
        return self.run(self.net, x)


@paddle.no_grad()
def initialise(model: nn.Layer, sample: Tensor) -> None:
    """Draws each product's weights, so that its result on `sample` has a size of 0.5."""

    def rescale(layer: nn.Layer, _: object, result: Tensor) -> Tensor:
        hooks.pop(layer).remove()
        factor = 0.5 / (result.square().mean().sqrt() + 1e-6)
        for weight in layer.parameters():
            weight.set_value(weight * factor)
        return result * factor

    products = [x for x in model.sublayers() if isinstance(x, nn.Linear | nn.layer.conv._ConvNd)]
    for weight in (each for layer in products for each in layer.parameters()):
        weight.set_value(paddle.randn(weight.shape) * (1 if weight.ndim > 1 else 0.1))
    hooks = {layer: layer.register_forward_post_hook(rescale) for layer in products}
    model(sample)
    for hook in hooks.values():
        hook.remove()


def export(name: str) -> None:
    task, kind, settings, run = BUILDS[name]
    kind = getattr(importlib.import_module(f"paddlex.inference.models.{task}.modeling"), kind)
    paddle.seed(0)
    (model := Wrapped(kind(kind.config_class(**settings)), run)).eval()
    sizes, program = models.MODELS[name].sizes, models.program_of(name)
    initialise(model, paddle.to_tensor(next(models.images(sizes))))
    batch, height, width = (each[0] if len(each) == 1 else None for each in sizes)
    spec = paddle.static.InputSpec([batch, 3, height, width], name="x")
    # PaddleX gives some transposes too few axes, which only eager Paddle accepts.
    transpose = paddle.pir.Value.transpose
    padded = lambda x, axes: transpose(x, [*axes, *range(len(axes), x.ndim)])
    with mock.patch.object(paddle.pir.Value, "transpose", paddle.jit.not_to_static(padded)):
        static = paddle.jit.to_static(model, input_spec=[spec], full_graph=True)
        paddle.jit.save(static, str(program.with_suffix("")))
    with tempfile.NamedTemporaryFile("w", suffix=".json") as copy:
        # paddle2onnx misreads a resize's factors and a padding's value in float64.
        doubles = re.compile(r'a_f64(?=[^\[\]]*\]\},"N":"scale"|[^{}]*\},"N":"pad_value")')
        copy.write(doubles.sub("a_f32", program.read_text()))
        copy.flush()
        files = copy.name, str(program.with_suffix(".pdiparams")), str(models.onnx_of(name))
        paddle2onnx.export(*files, 17, optimize_tool="None", enable_onnx_checker=False)


if __name__ == "__main__":
    export(sys.argv[1])
