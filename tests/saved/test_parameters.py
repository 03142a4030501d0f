"""A model from `sotjit.load` follows its parameters, and leaves its tables exact."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from saved.exporting import Wrapped, assert_close, config_for, normal, predict, save, save_legacy

import sotjit
from sotjit.saved import parameters

IMAGE = normal(1, 3, 6, 6)


def network():
    paddle.seed(0)
    return nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Flatten(), nn.Linear(64, 64))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(network(), tmp_path_factory.mktemp("model"), [1, 3, 6, 6])


def step(weights):
    for weight in weights:
        weight.stop_gradient = False
    sum(weight.square().sum() for weight in weights).backward()
    paddle.optimizer.SGD(0.1, parameters=weights).step()


def set_state_dict(weights):
    holder = nn.ParameterList(weights)
    holder.set_state_dict({name: x * 0.5 for name, x in holder.state_dict().items()})


def each(change):
    return paddle.no_grad()(lambda weights: [change(weight) for weight in weights])


CHANGES = {
    "in place": each(lambda x: x.scale_(0.5)),
    "an item": each(lambda x: x.__setitem__(0, 2.0)),
    "set_value": each(lambda x: x.set_value(x.numpy()[::-1].copy())),
    "copy_": each(lambda x: x.copy_(x * 0.5, True)),
    "data": each(lambda x: setattr(x, "data", x * 0.5)),
    "the dense tensor": each(lambda x: x.get_tensor().set(x.numpy() * 0.5, paddle.CPUPlace())),
    "an optimizer": step,
    "set_state_dict": set_state_dict,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("keeps_the_list", [False, True])
def test_each_kind_of_change_shows_in_the_next_call(folder, change, keeps_the_list):
    sotjit.reset()
    model, layer = sotjit.load(folder), network().eval()
    kept = model.parameters() if keeps_the_list else None
    model(IMAGE)
    for _ in range(2):
        change(kept or model.parameters())
        change(layer.parameters())
        assert_close(model(IMAGE), [layer(paddle.to_tensor(IMAGE)).numpy()])
    assert sotjit.stats().graphs == 1


def test_a_view_that_outlives_its_parameter_is_followed(folder):
    model, layer = sotjit.load(folder), network().eval()
    views = [weight.detach() for weight in model.parameters()]
    for _ in range(2):
        model(IMAGE)
    CHANGES["copy_"](views + layer.parameters())
    assert_close(model(IMAGE), [layer(paddle.to_tensor(IMAGE)).numpy()])


def test_calls_compare_nothing_once_the_parameters_are_let_go(folder, monkeypatch):
    model = sotjit.load(folder)
    before = model(IMAGE)
    identities = list(map(id, model.parameters()))
    model(IMAGE)
    monkeypatch.delattr(parameters, "_same_bytes")
    assert_close(model(IMAGE), before, 0)
    assert list(map(id, model.parameters())) == identities


def test_a_weight_may_get_another_shape(tmp_path):
    model = sotjit.load(save(nn.Linear(3, 2, bias_attr=False), tmp_path, [1, 3]))
    model(normal(1, 3))
    model.parameters()[0].get_tensor().set(normal(3, 40), paddle.CPUPlace())
    assert_close(model(normal(1, 3)), [normal(1, 3) @ normal(3, 40)])


def one_infinity(table):
    table[0, 1] = -np.inf
    return table


TABLES = {
    "a buffer": (normal(64, 64), False),
    "a mask": (np.triu(np.full((64, 64), -1e4, "float32"), 1), True),
    "an infinity": (one_infinity(normal(64, 64)), True),
    "ids": (np.arange(64 * 64, dtype="float32").reshape(64, 64), True),
}


@pytest.mark.parametrize(("table", "is_parameter"), TABLES.values(), ids=TABLES)
def test_a_small_format_leaves_tables_alone(tmp_path, table, is_parameter):
    layer = Wrapped(lambda m, at: (m.table.gather(at), m.words(at)), words=nn.Embedding(64, 64))
    layer.words.weight.stop_gradient = True  # It is a weight all the same.
    if is_parameter:
        initial = nn.initializer.Assign(table)
        layer.table = layer.create_parameter(table.shape, default_initializer=initial)
    else:
        layer.register_buffer("table", paddle.to_tensor(table))
    at, words = paddle.to_tensor([0, 63]), layer.words.weight.numpy()[[0, 63]]
    with paddle.no_grad():
        direct = sotjit.symbolic_translate(layer.function, freeze=True, weights="int8")(layer, at)
    loaded = sotjit.load(save(layer, tmp_path, InputSpec([2], "int64")), weights="int8")(at)
    for rows, rounded in (loaded, direct):
        np.testing.assert_array_equal(rows.numpy(), table[[0, 63]])
        assert 0 < np.abs(rounded.numpy() - words).max() < 0.01


class Printing(paddle.nn.Linear):
    def forward(self, x):
        return super().forward(paddle.static.Print(x))


def old_printing():
    x = paddle.static.data("x", [None, 3])
    return [x], [paddle.static.nn.fc(paddle.static.Print(x), 2)]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_model_that_paddle_runs_follows_changes_after_its_files_have_gone(is_old, tmp_path):
    if is_old:
        save_legacy(old_printing, tmp_path)
    else:
        save(Printing(3, 2), tmp_path, [None, 3])
    x = normal(4, 3)
    expected = predict(paddle.base.core.create_predictor(config_for(tmp_path)), x)
    with pytest.warns(sotjit.SotjitWarning, match="print"):
        model = sotjit.load(tmp_path)
    for file in tmp_path.iterdir():
        file.unlink()
    assert isinstance(model, sotjit.Model)
    assert_close(model(x), expected)
    for weight in model.parameters():
        weight.set_value(weight * 2)
    assert_close([model(paddle.to_tensor(x))[0].numpy()], [2 * expected[0]])
