"""Layers and functions are exported through the tracer, and whatever needs Python is an error."""

import inspect
import math
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec
from saved.exporting import assert_close, normal
from support.exports import exported, package_in

import sotjit
from sotjit.graph.ir import leaves
from sotjit.paddle_compat import patches

ROWS = InputSpec([None, 4])


def eager(function, *arrays):
    with paddle.no_grad():
        return [
            x.numpy() for x in leaves(function(*map(paddle.to_tensor, arrays))) if x is not None
        ]


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.body = nn.Embedding(50, 16), nn.TransformerEncoderLayer(16, 2, 32)
        self.register_buffer("places", paddle.randn([512, 16]))

    def forward(self, ids, mask):
        x = self.body(self.words(ids) + self.places[: ids.shape[1]], mask[:, None, None] * 1e4)
        return {"first": x[:, 0], "mean": x.sum(1) / ids.shape[1] ** 0.5, "nothing": None}


def test_a_layer_keeps_its_sizes_open_and_runs_for_inference(tmp_path):
    net = Encoder()
    model = exported(net, tmp_path, [InputSpec([None, None], "int64"), InputSpec([-1, -1])])
    assert net.training and net.body.dropout.training
    assert (model.input_names, model.output_names) == (["ids", "mask"], ["first", "mean"])
    net.eval()
    for batch, length in (1, 1), (1, 9), (3, 1), (5, 200):
        ids = np.arange(batch * length).reshape(batch, length) % 50
        mask = -(ids % 7 == 3).astype("float32")
        assert_close(model(ids, mask), eager(net, ids, mask))
    assert_close(model(ids, mask[:1]), eager(net, ids, mask[:1]))
    with pytest.raises(ValueError, match="an index is out of range"):
        model(ids + 1, mask)
    with pytest.raises(ValueError, match="the sizes do not fit"):
        model(np.zeros((1, 513), "int64"), np.zeros((1, 513), "float32"))


def test_python_may_branch_and_loop_on_sizes(tmp_path):
    cell = nn.GRUCell(4, 4)

    def scan(inputs, factor):
        x, h = inputs["x"], inputs["h"]
        for step in range(x.shape[1]):
            h, _ = cell(x[:, step], h)
        return h * factor if x.shape[0] > 3 else h[:, ::2], x

    specs = {"x": InputSpec([None, None, 4], name="x"), "h": InputSpec([None, 4], name="h")}
    model = exported(scan, tmp_path, [specs, 2.5])
    for batch, steps in (2, 40), (4, 300), (1, 1), (9, 2):
        x, h = normal(batch, steps, 4), normal(batch, 4)
        assert_close(model(x, h), eager(lambda x, h: scan({"x": x, "h": h}, 2.5), x, h))


def test_python_may_compute_with_sizes(tmp_path):
    scales = normal(4)

    def scaled(x):
        n = x.shape[0]
        more = x * n**2 * (n & 3) * (x.shape == [5, 4]), x * paddle.to_tensor(scales)
        more += paddle.arange(n, dtype="float32"), F.interpolate(x[None, None], scale_factor=1.5)
        half, third = math.ceil(n / 2), math.floor(n / 3)
        return x[:half] / math.sqrt(n) + float(n) ** -1.5, x[third:] * (1 / n - int(n * 0.7)), *more

    model = exported(scaled, tmp_path, [ROWS])
    for rows in 1, 2, 5, 10, 1001:
        assert_close(model(x := normal(rows, 4)), eager(scaled, x), 1e-6)


def test_a_function_may_end_in_suppression(tmp_path):
    def detect(boxes, scores):
        return paddle._C_ops.multiclass_nms3(boxes, scores, None, 0.5, 20, 9, 0.4, True, 1.0, -1)

    model = exported(detect, tmp_path, [InputSpec([None, 30, 4]), InputSpec([None, 2, 30])])
    for images, shift in (1, 0), (3, 0), (2, -9):
        inputs = np.sort(normal(images, 30, 4)), normal(images, 2, 30) + shift
        assert_close(model(*inputs), eager(detect, *inputs), 0)


@pytest.mark.parametrize(
    "options", [{"precision": "int8", "fast_math": True}, {"weights": "int4"}, {"freeze": False}]
)
def test_the_options_act_as_in_the_jit(options, tmp_path):
    net = nn.Sequential(nn.Conv2D(64, 64, 3), nn.ReLU(), nn.Linear(64, 64))
    x, is_rounded = normal(1, 64, 12, 66), "freeze" not in options
    model = exported(net, tmp_path, [x], None if "precision" in options else ["avx2"], **options)
    jit = sotjit.symbolic_translate(net.eval() or net, **{"freeze": True} | options)
    assert_close(model(x), eager(jit, x), 0.02 if is_rounded else 1e-4)
    assert np.allclose(model(x), eager(net, x), atol=1e-3) != is_rounded


def test_folded_convolutions_are_never_wrong(tmp_path):
    wide, narrow = nn.Conv2D(4, 4, 3, padding=1), nn.Conv2D(4, 4, 1)
    branches, x = lambda x: wide(x) + narrow(x), normal(1, 4, 6, 6)
    model = exported(branches, tmp_path, [x])
    assert_close(model(x), eager(branches, x))
    x[0, 0, 3, 3] = np.inf
    with pytest.raises(ValueError, match="an infinity or a NaN has reached a merged convolution"):
        model(x)
    for layer in wide, narrow:  # These are too large to fold.
        layer.weight.set_value(layer.weight * 1e20)
    np.testing.assert_allclose(exported(branches, tmp_path, [x])(x), eager(branches, x), 1e-3)


def test_to_static_is_traced_through(tmp_path):
    net = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
    static = paddle.jit.to_static(nn.Sequential(net), full_graph=False)
    model = exported(static, tmp_path, [ROWS])
    assert_close(model(normal(3, 4)), eager(net[0], normal(3, 4)))
    assert not patches.is_applied(patches.PatchGroup.TO_STATIC)


def test_a_break_that_only_the_first_call_has_is_no_error(tmp_path):
    known = {}

    def doubling(x):
        if not known:
            known["factor"] = int(paddle.ones([2]).sum().numpy())
        return x * known["factor"]

    assert_close(exported(doubling, tmp_path, [ROWS])(normal(3, 4)), [normal(3, 4) * 2])


def branching(x):
    return x if x.sum() > 0 else -x  # Here.


def without_kernel(x):
    return paddle.linalg.svd(x)[1]  # Here.


def drawing(x):
    return F.dropout(x, 0.5)  # Here.


def sized_by_data(x):
    return paddle.nonzero(x)  # Here.


def with_state(x, total=paddle.zeros([4])):  # noqa: B008
    total[:] = x[0]  # Here.
    return x + total


def pinning(x):
    return x.tile([len(str(x.shape[1])), 1])  # Here.


def never_fitting(x):
    return x @ paddle.ones([5, 2])  # Here.


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branching, "the graph breaks at .*, as a branch depends on a tensor's value"),
        (without_kernel, "the op svd at .* needs Paddle, as it has no native kernel"),
        (drawing, "the op dropout at .* needs Paddle, as it draws"),
        (sized_by_data, "the op nonzero at .* needs Paddle"),
        (with_state, "the op setitem at .* changes a tensor that outlives the call"),
        (pinning, "needs other code for each size"),
        (never_fitting, r"for x = float32\[1, 4\], it fails at .*matmul"),
    ],
)
def test_what_needs_python_is_an_error_that_names_its_line(function, message, tmp_path):
    lines, first = inspect.getsourcelines(function)
    lineno = first + next(k for k, line in enumerate(lines) if "# Here." in line)
    with pytest.raises(sotjit.ExportError, match=message) as caught:
        sotjit.export(
            function,
            tmp_path / "a" / "b",
            [ROWS if function is not pinning else InputSpec([2, None])],
            ["avx2"],
        )
    assert f"test_functions.py:{lineno}" in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_python_state_that_changes_gets_a_warning(tmp_path):
    class Counting(nn.Layer):
        def forward(self, x):
            self.calls += 1
            return x * self.calls

    (net := Counting()).calls = 0
    with warnings.catch_warnings(action="error", category=sotjit.SotjitWarning):
        with pytest.raises(sotjit.SotjitWarning, match="changes Python state"):
            sotjit.export(net, tmp_path / "net", [ROWS])


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"input_spec": None}, TypeError, "give its input_spec"),
        ({"targets": ["sve"]}, ValueError, "cannot be 'sve'; the valid values are 'avx512-vnni'"),
        ({"targets": ["avx2", "neon"]}, ValueError, "cannot hold both avx2 and neon"),
        ({"dynamic": False}, ValueError, "dynamic=False needs examples"),
        ({"backend": "eager"}, ValueError, "the backend of an export cannot be 'eager'"),
        ({"examples": [[(2, 5)]]}, ValueError, r"is float32\[\?, 4\], but an example has \[2, 5\]"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        sotjit.export(paddle.tanh, tmp_path / "net", **{"input_spec": [ROWS]} | arguments)


def test_a_value_that_is_read_from_the_first_input_is_not_baked_in(tmp_path):
    class Calibrated(nn.Layer):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = float(x.abs().max())
            return x / self.scale

    with pytest.raises(sotjit.ExportError, match="the graph breaks"):
        exported(layer := Calibrated(), tmp_path, [ROWS])
    assert layer.scale is None


def test_sizes_at_which_python_would_raise_or_change_the_rank_are_refused(tmp_path):
    function = lambda x: (x * (1 / (x.shape[0] - 5)) * math.sqrt(x.shape[0] - 3)).squeeze()
    model = exported(function, tmp_path, [ROWS], examples=[[(9, 4)]])
    assert_close(model(rows := normal(7, 4)), eager(function, rows))
    assert model.output_specs[0].shape == (None, 4)
    for count in 1, 2, 5:
        with pytest.raises(ValueError):
            model(normal(count, 4))


def test_a_new_export_in_the_same_folder_is_the_one_that_runs(tmp_path, monkeypatch):
    for factor in 2, 3:
        sotjit.export(lambda x, factor=factor: x * factor, tmp_path / "net", [ROWS], ["avx2"])
        assert package_in(tmp_path / "net").Model()(np.ones((1, 4), "f"))[0][0, 0] == factor
    monkeypatch.chdir(tmp_path / "net")
    with pytest.raises(OSError, match="working directory"):
        sotjit.export(paddle.tanh, ".", [ROWS])
