"""Published models as their projects export them for inference, with random weights.

`python tests/zoo/exports.py NAME FOLDER` writes FOLDER/inference.json with its parameters, and
inputs of three sizes in FOLDER/inputs0.npz to inputs2.npz. As with models.py, each model needs a
process of its own, and nothing is downloaded.
"""

import importlib
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.static import InputSpec

ZOO = runpy.run_path(str(Path(__file__).with_name("models.py")))
EXPORTS = {}


@dataclass(frozen=True)
class Export:
    """A model's builder, its image's exported shape, and three shapes that fit it."""

    build: Callable[[], paddle.nn.Layer]
    image: tuple[int | None, ...]
    shapes: tuple[tuple[int, ...], ...]
    # A detector takes pairs of numbers for each image too.
    pairs: tuple[str, ...]

    def specs(self):
        pairs = [InputSpec([None, 2], "float32", name) for name in self.pairs]
        return [InputSpec(list(self.image), "float32", "image"), *pairs]

    def inputs(self, number):
        batch, _, height, width = shape = self.shapes[number]
        random = np.random.RandomState(number)
        # Noise alone averages out, which would make all places look alike to the deep layers.
        coarse = random.randn(batch, 3, height // 16 + 1, width // 16 + 1)
        image = coarse.repeat(16, 2).repeat(16, 3)[..., :height, :width] + random.randn(*shape) / 2
        pairs = dict(im_shape=[[height, width]] * batch, scale_factor=1 + random.rand(batch, 2))
        arrays = dict(image=image, **{name: pairs[name] for name in self.pairs})
        return {name: np.asarray(array, "float32") for name, array in arrays.items()}

    def layer(self):
        paddle.seed(0)
        np.random.seed(0)
        layer = self.build()
        layer.eval()
        as_if_trained(layer, [paddle.to_tensor(array) for array in self.inputs(1).values()])
        return layer


def export(image, *shapes, pairs=()):
    def register(build):
        EXPORTS[build.__name__] = Export(build, image, shapes, pairs)
        return build

    return register


def as_if_trained(layer, inputs):
    """Fill the weights that start as constants, and fit batch norm's statistics to the inputs."""

    def fit(norm, args):
        axes = [0, *range(2, args[0].ndim)]
        variance = args[0].var(axes, unbiased=False)
        norm._mean.set_value(args[0].mean(axes))
        norm._variance.set_value(variance + 0.2 * variance.mean() + 0.01 * (args[0] ** 2).mean())

    for weight in layer.parameters():
        values = weight.numpy()
        if weight.is_floating_point() and values.min() == values.max():
            weight.set_value(values + 0.05 * np.random.randn(*values.shape).astype(values.dtype))
    norms = [part for part in layer.sublayers() if hasattr(part, "_variance")]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    with paddle.no_grad():
        layer(*inputs)
    for hook in hooks:
        hook.remove()


class Deployed(paddle.nn.Layer):
    """A network with a forward pass from tensors to tensors, where its own takes arrays."""

    def __init__(self, net, run):
        super().__init__()
        self.net, self.run = net, run

    def forward(self, image, first=None, second=None):
        if first is None:
            return self.run(self.net, image)
        if second is None:
            return self.run(self.net, image, first)
        return self.run(self.net, image, first, second)


def _paddlex(task, module, name, **options):
    models = "paddlex.inference.models"
    tasks = (f"{models}.{part}" for part in ("common", "doc_vlm", "image_classification", task))
    ZOO["bare"]("paddlex", "paddlex.inference", "paddlex.inference.utils", models, *tasks)
    cls = getattr(importlib.import_module(f"{models}.{task}.modeling.{module}"), name)
    return cls(cls.config_class(**options))


def _body_and_head(net, image):
    return net.head(net.model(image))


ANY_SIZE = (None, 3, None, None)
PAGES = (ANY_SIZE, (1, 3, 96, 128), (2, 3, 160, 96), (1, 3, 32, 224))
LINES = ((None, 3, 48, None), (1, 3, 48, 320), (3, 3, 48, 160), (2, 3, 48, 411))
SCENES = (ANY_SIZE, (1, 3, 128, 256), (2, 3, 160, 96), (1, 3, 97, 131))
SMALL_HGNET = dict(
    stem_channels=[3, 16, 16],
    stage_in_channels=[16, 64, 128, 256],
    stage_mid_channels=[16, 32, 48, 64],
    stage_out_channels=[64, 128, 256, 512],
    stage_num_blocks=[1, 1, 2, 1],
    stage_numb_of_layers=[3, 3, 3, 3],
)


def _square(side):
    return (None, 3, side, side), *((batch, 3, side, side) for batch in (1, 2, 3))


@export(*PAGES)
def ocr_mobile_det():
    net = _paddlex("text_detection", "pp_ocrv5_mobile_det", "PPOCRV5MobileDet")
    return Deployed(net, _body_and_head)


@export(*LINES)
def ocr_mobile_rec():
    # Only the first of the strided blocks after the stem halves the width.
    blocks = [
        [[3, 16, 32, 1, False]],
        [[3, 32, 64, 1, False], [3, 64, 64, 1, False]],
        [[3, 64, 128, [2, 1], False], [3, 128, 128, 1, False]],
        [[3, 128, 256, [1, 2], False], *[[5, 256, 256, 1, False]] * 4],
        [
            [5, 256, 512, [2, 1], True],
            [5, 512, 512, 1, True],
            [5, 512, 512, [2, 1], False],
            [5, 512, 512, 1, False],
        ],
    ]
    backbone = dict(scale=0.95, divisor=16, block_configs=blocks)
    net = _paddlex(
        "text_recognition", "pp_ocrv5_mobile_rec", "PPOCRV5MobileRec", backbone_config=backbone
    )
    return Deployed(net, _body_and_head)


@export(*PAGES)
def ocr_server_det():
    net = _paddlex(
        "text_detection", "pp_ocrv5_server_det", "PPOCRV5ServerDet", backbone_config=SMALL_HGNET
    )
    return Deployed(net, _body_and_head)


@export(*LINES)
def ocr_server_rec():
    backbone = dict(
        SMALL_HGNET,
        stem_strides=[2, 1, 1, 1, 1],
        stage_downsample=[True] * 4,
        stage_downsample_strides=[[2, 1], [1, 2], [2, 1], [2, 1]],
    )
    net = _paddlex(
        "text_recognition", "pp_ocrv5_server_rec", "PPOCRV5ServerRec", backbone_config=backbone
    )
    return Deployed(net, _body_and_head)


def _boxes(net, image, im_shape, scale_factor):
    outputs = net.model(image)
    last = outputs["intermediate_reference_points"][:, -1], outputs["intermediate_logits"][:, -1]
    return net.post_process(last, im_shape, scale_factor, im_shape)[:2]


class DeformableAttention(paddle.nn.Layer):
    """As paddledet exports it. Paddlex's own transposes four of five axes, as only eager allows."""

    def forward(self, value, shapes, sides, starts, locations, weights, step):
        (_, _, heads, depth), (_, queries, _, levels, points, _) = value.shape, locations.shape
        grids, samples = 2 * locations - 1, []
        for level, part in enumerate(value.split([h * w for h, w in sides], axis=1)):
            image = part.flatten(2).transpose([0, 2, 1]).reshape([-1, depth, *sides[level]])
            grid = grids[:, :, :, level].transpose([0, 2, 1, 3, 4]).flatten(0, 1)
            samples.append(F.grid_sample(image, grid, align_corners=False))
        weights = weights.transpose([0, 2, 1, 3, 4]).reshape([-1, 1, queries, levels * points])
        mixed = (paddle.stack(samples, axis=-2).flatten(-2) * weights).sum(-1)
        return mixed.reshape([-1, heads * depth, queries]).transpose([0, 2, 1])


@export(*_square(256), pairs=("im_shape", "scale_factor"))
def layout_rtdetr():
    net = _paddlex(
        "object_detection",
        "rt_detr",
        "RTDETR",
        backbone_config=SMALL_HGNET,
        encoder_in_channels=[128, 256, 512],
        encoder_hidden_dim=64,
        encoder_ffn_dim=128,
        d_model=64,
        decoder_in_channels=[64, 64, 64],
        decoder_ffn_dim=128,
        decoder_layers=3,
        num_queries=50,
        num_labels=11,
    )
    for layer in net.model.decoder.layers:
        layer.encoder_attn.attn = DeformableAttention()
    return Deployed(net, _boxes)


def _structure(net, image):
    """SLANet's decoder in the form that PaddleOCR exports: one loop, which ends on the data."""
    features, head, config = net.backbone(image), net.head, net.config
    batch, steps, words = features.shape[0], config.max_text_length + 1, config.out_channels
    hidden, word = paddle.zeros([batch, config.hidden_size]), paddle.zeros([batch], "int64")
    scores, chosen = paddle.zeros([batch, steps, words]), paddle.zeros([batch, steps], "int64")
    step = paddle.zeros([], "int64")
    while paddle.logical_and(step < steps, ~(chosen == words - 1).any(-1).all()):
        hidden, _ = head.structure_attention_cell(hidden, features, F.one_hot(word, words))
        score = head.structure_generator(hidden)
        word = score.argmax(axis=1)
        scores[:, step, :] = score
        chosen[:, step] = word
        step = step + 1
    return F.softmax(scores[:, :step])


@export(ANY_SIZE, (1, 3, 128, 128), (2, 3, 96, 160), (1, 3, 122, 122))
def table_slanet():
    net = _paddlex("table_structure_recognition", "slanet", "SLANet", max_text_length=20)
    return Deployed(net, _structure)


def _unwarped(net, image):
    small = F.interpolate(image, net.upsample_size, mode="bilinear", align_corners=True)
    grid = net.head(paddle.concat(net.backbone(small), axis=1))
    grid = F.interpolate(grid, image.shape[2:], mode="bilinear", align_corners=True)
    return F.grid_sample(image, grid.transpose([0, 2, 3, 1]), align_corners=True)


@export(*SCENES)
def uvdoc():
    net = _paddlex("image_unwarping", "uvdoc", "UVDocNet", upsample_size=[178, 122])
    return Deployed(net, _unwarped)


def _suppressed(net, image, scale_factor):
    found = net(dict(image=image, scale_factor=scale_factor))
    return found["bbox"], found["bbox_num"]


def _nms(boxes, scores):
    """As later versions of paddledet call it. This one's call works only in the old IR."""
    options = 0.01, 100, 20, 0.7, True, 1.0, -1
    found, index, counts = paddle._C_ops.multiclass_nms3(boxes, scores, None, *options)
    return found, counts, index


@export(*_square(160), pairs=("scale_factor",))
def ppyoloe():
    net = ZOO["det_ppyoloe"]()[0]
    net.yolo_head.nms = _nms
    return Deployed(net, _suppressed)


def _classes(net, image):
    logits = net(image)[0]
    return paddle.argmax(logits, axis=1, dtype="int32"), F.softmax(logits, axis=1)


@export(*SCENES)
def seg_ppliteseg():
    models = ZOO["_seg"]()
    return Deployed(models.PPLiteSeg(5, models.backbones.STDC1()), _classes)


@export(*SCENES)
def seg_deeplabv3p():
    models = ZOO["_seg"]()
    backbone = models.backbones.ResNet18_vd(output_stride=8)
    return Deployed(models.DeepLabV3P(5, backbone), _classes)


@export(*SCENES)
def seg_segformer():
    models = ZOO["_seg"]()
    return Deployed(models.SegFormer(5, models.backbones.MixVisionTransformer_B0(), 64), _classes)


def save(name, folder):
    model, folder = EXPORTS[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    static = paddle.jit.to_static(model.layer(), input_spec=model.specs(), full_graph=True)
    paddle.jit.save(static, str(folder / "inference"))
    for number in range(len(model.shapes)):
        np.savez(folder / f"inputs{number}.npz", **model.inputs(number))


if __name__ == "__main__":
    save(*sys.argv[1:])
