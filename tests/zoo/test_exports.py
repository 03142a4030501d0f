"""Exported models against Paddle's own predictor. Run with `tox -e zoo`."""

import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.base import core
from paddle.vision import models
from saved.exporting import assert_close, config_for, normal, predict, save
from support.exports import exported

import sotjit

SCRIPT = Path(__file__).with_name("exports.py")
ZOO = runpy.run_path(str(SCRIPT))
FAMILIES = """
    alexnet densenet121 googlenet inception_v3 mobilenet_v1 mobilenet_v2 mobilenet_v3_small
    resnet18 resnext50_32x4d wide_resnet50_2 shufflenet_v2_x0_5 squeezenet1_1 vgg11 LeNet
"""
pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("paddlex") is None or importlib.util.find_spec("ppdet") is None,
    reason="the zoo is not installed",
)


def sensitivity(predictor, image, *others):
    """How far Paddle's own results move if the image does by a rounding. Random nets amplify it."""
    nudged = image * (1 + np.float32(2e-7) * normal(*image.shape, seed=1))
    pairs = zip(predict(predictor, image, *others), predict(predictor, nudged, *others))
    return max(abs(a - b).max() / abs(a).max() for a, b in pairs if a.dtype.kind == "f")


def both(folder, calls):
    """For each call, our outputs, Paddle's, and a tolerance."""
    sotjit.reset()
    model, predictor = sotjit.load(folder), core.create_predictor(config_for(folder))
    results = [
        (model(*arrays), predict(predictor, *arrays), 1e-4 + 20 * sensitivity(predictor, *arrays))
        for arrays in calls
    ]
    stats = sotjit.stats()
    assert stats.fallbacks == 0 and stats.native_ops >= 19 * stats.eager_ops
    return results


@pytest.mark.parametrize("name", FAMILIES.split())
def test_a_family_of_paddle_vision(name, tmp_path):
    paddle.seed(0)
    layer = getattr(models, name)()
    layer.eval()
    # Paddle can export these only for one size of image.
    side = {"LeNet": 28, "alexnet": 224, "googlenet": 224, "shufflenet_v2_x0_5": 96}.get(name)
    channels = 1 if name == "LeNet" else 3
    sizes = (2, 96, 128), (1, 224, 224), (3, 161, 97)
    images = [normal(n, channels, side or h, side or w) for n, h, w in sizes]
    ZOO["as_if_trained"](layer, [paddle.to_tensor(images[0])])
    for results in both(save(layer, tmp_path, [None, channels, side, side]), zip(images)):
        assert_close(*results)
    assert sotjit.stats().translations <= 2


@pytest.mark.parametrize("name", ZOO["EXPORTS"])
def test_an_exported_model(name, tmp_path):
    done = subprocess.run([sys.executable, SCRIPT, name, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    calls = [list(np.load(path).values()) for path in sorted(tmp_path.glob("inputs*.npz"))]
    results, standalone = both(tmp_path, calls), exported(tmp_path, tmp_path, targets=None)
    results += [(standalone(*arrays), *rest) for arrays, (_, *rest) in zip(calls, results)]
    for ours, theirs, tolerance in results:
        if name.startswith("seg_"):  # Rounding decides between classes that are as likely.
            best = np.sort(theirs[1], 1)
            ours[0] = np.where(best[:, -1] - best[:, -2] < 1e-3, theirs[0], ours[0])
        if name in ("layout_rtdetr", "ppyoloe"):  # And the order of boxes that are as likely.
            distances = np.abs(theirs[0][:, None] - ours[0]).max(-1)
            assert len(set(order := distances.argmin(1))) == len(ours[0])
            assert_close([ours[0][:, 1]], [theirs[0][:, 1]], 1e-3)
            ours[0], tolerance = ours[0][order], 1e-3
        assert_close(ours, theirs, min(tolerance, 1e-2))
