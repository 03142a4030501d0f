"""Saves Layers, and runs what was saved on Paddle's own predictor."""

import numpy as np
import paddle
from paddle.base import core
from paddle.static import InputSpec

import sotjit


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def save(model, folder, *specs):
    """A Layer or a function. A spec that is a list is the shape of a float32 input."""
    specs = [InputSpec(spec) if isinstance(spec, list) else spec for spec in specs]
    is_layer = isinstance(model, paddle.nn.Layer)
    static = paddle.jit.to_static(model, input_spec=specs, full_graph=True)
    paddle.jit.save(model if is_layer else static, f"{folder}/inference", specs)
    return folder


def save_legacy(build, folder, **options):
    """`build` adds ops to an old program, and gives its inputs and outputs."""
    with paddle.pir_utils.OldIrGuard(), static_mode():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup), paddle.static.scope_guard(core.Scope()):
            inputs, outputs = build()
            (executor := paddle.static.Executor("cpu")).run(startup)
            paddle.static.save_inference_model(
                f"{folder}/inference", inputs, outputs, executor, **options
            )
    return folder


def static_mode():
    return paddle.base.framework._dygraph_guard(None)


def config_for(folder):
    program = next(path for path in folder.iterdir() if path.suffix in (".json", ".pdmodel"))
    config = core.AnalysisConfig(str(program), str(program.with_suffix(".pdiparams")))
    config.disable_onednn()
    config.disable_glog_info()
    return config


def predict(predictor, *arrays):
    for name, array in zip(predictor.get_input_names(), arrays, strict=True):
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    return [predictor.get_output_handle(x).copy_to_cpu() for x in predictor.get_output_names()]


def assert_close(got, expected, tolerance=1e-4):
    for found, wanted in zip(got, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        slack = tolerance * np.abs(wanted.astype(float)).max(initial=0)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=slack * (found.dtype.kind == "f"))


def check(folder, *calls, tolerance=1e-4, **options):
    """Compares `sotjit.load` with Paddle's predictor on each list of inputs. Gives the counts."""
    sotjit.reset()
    model, predictor = sotjit.load(folder, **options), core.create_predictor(config_for(folder))
    assert model.input_names == predictor.get_input_names()
    assert model.output_names == predictor.get_output_names()
    for arrays in calls:
        assert_close(model(*arrays), predict(predictor, *arrays), tolerance)
    assert sotjit.stats().fallbacks == 0
    return sotjit.stats()


class Wrapped(paddle.nn.Layer):
    """A function of itself and an input. Its parts are Layers, or arrays that become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, paddle.nn.Layer):
                self.add_sublayer(name, part)
            else:
                self.register_buffer(name, paddle.to_tensor(part))

    def forward(self, x):
        return self.function(self, x)


class Small(paddle.nn.Layer):
    """It halves an image and doubles it again, so its sides must be even."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = paddle.nn.Conv2D(3, 8, 3, padding=1), paddle.nn.BatchNorm2D(8)
        self.down, self.last = paddle.nn.Conv2D(8, 8, 3, 2, 1), paddle.nn.Linear(8, 5)

    def forward(self, image):
        x = paddle.nn.functional.relu(self.norm(self.first(image)))
        x = x + paddle.nn.functional.interpolate(self.down(x), scale_factor=2)
        rows = x.reshape([0, 8, -1]).transpose([0, 2, 1])
        return x, self.last(rows).mean(1)


def small(folder, seed=0):
    paddle.seed(seed)
    return save(Small(), folder, [None, 3, None, None])
