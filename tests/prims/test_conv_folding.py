"""What frozen weights let the passes fold, and that the results stay eager's."""

import collections

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.native_comparison import assert_close, floats, native

import sotjit
from sotjit.backends.native.runtime.profile import profile


def norm(channels):
    layer = nn.BatchNorm2D(channels)
    for seed, tensor in enumerate(layer.parameters()):
        tensor.set_value(np.abs(floats(channels, seed=seed)) + 0.3)
    layer.eval()
    return layer


def conv(*args, kind=nn.Conv2D, **options):
    return kind(*args, **options, bias_attr=nn.initializer.Normal())


def up(*args, **options):
    return conv(*args, kind=nn.Conv2DTranspose, **options)


def kernels_of(function, *layers, sides=((32, 24), (16, 40), (8, 8))):
    """How many kernels of each kind a call runs."""
    sotjit.reset()
    compiled = native(function, freeze=True, dynamic=True)
    with paddle.no_grad():
        for height, width in sides:
            x = paddle.to_tensor(floats(2, 16, height, width))
            compiled(x, *layers)
            with profile() as times:
                found = compiled(x, *layers)
            assert_close([found.numpy()], [function(x, *layers).numpy()])
    assert sotjit.stats().eager_ops == 0
    return collections.Counter(label.split()[0] for label in times for _ in times[label])


@pytest.mark.parametrize("groups", [1, 4, 16])
def test_parallel_branches_become_one_convolution(groups):
    def block(x, same, *branches):
        y = 0 + same(x)
        for branch in branches:
            y += branch(x)
        return F.hardswish(y * 1.5 + 0.25)

    sizes = (1, 0), (3, 1), (5, 2), ((1, 3), (0, 1))
    branches = [nn.Sequential(conv(16, 16, k, 1, p, groups=groups), norm(16)) for k, p in sizes]
    assert kernels_of(block, norm(16), *branches)["conv"] == 1


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (dict(kernel_size=3, stride=2, padding=1), dict(kernel_size=1, stride=2), 1),
        (dict(kernel_size=3, padding=[2, 0, 0, 2]), dict(kernel_size=1), 1),
        (dict(kernel_size=(3, 1), padding=(1, 0)), dict(kernel_size=(1, 3), padding=(0, 1)), 2),
        (dict(kernel_size=3, padding=1), dict(kernel_size=3, padding=2, dilation=2), 2),
        (dict(kernel_size=3, padding=1), dict(kernel_size=1, groups=2), 2),
    ],
)
def test_only_a_window_within_another_joins_it(first, second, count):
    layers = conv(16, 8, **first), conv(16, 8, **second)
    assert kernels_of(lambda x, a, b: a(x) + b(x), *layers)["conv"] == count


def test_a_result_that_is_needed_twice_is_computed_once():
    def twice(x, a, b):
        y = a(x)
        return b(y) * F.relu(y)

    assert kernels_of(twice, conv(16, 16, 3, 1, 1), norm(16))["conv"] == 1


@pytest.mark.parametrize(("middle", "padding", "count"), [(64, 0, 1), (2, 0, 2), (64, 1, 2)])
def test_two_pointwise_convolutions_join_if_that_is_less_work(middle, padding, count):
    model = nn.Sequential(conv(16, middle, 1), norm(middle), conv(middle, 24, 1, 1, padding))
    assert kernels_of(lambda x, model: model(x), model)["conv"] == count


def test_a_factor_for_each_pixel_is_not_taken_for_one_for_each_channel():
    factors = paddle.create_parameter([16], "float32")
    kernels_of(lambda x, a: a(x) * factors + factors, conv(16, 16, 1), sides=[(16, 16)])


def test_a_large_mean_is_not_moved_into_a_sum():
    layer, x = conv(16, 16, 1), paddle.to_tensor(floats(1, 16, 8, 8) + 1e6)
    function = lambda x: layer((x + -1e6) * 0.1)
    with paddle.no_grad():
        assert_close([native(function, freeze=True)(x).numpy()], [function(x).numpy()])


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (dict(kernel_size=2, stride=2), "conv"),
        (dict(kernel_size=(3, 1), stride=(3, 1)), "conv"),
        (dict(kernel_size=2, stride=2, output_padding=1), "transposed"),
        (dict(kernel_size=3, stride=2), "transposed"),
        (dict(kernel_size=2, stride=2, groups=2), "transposed"),
    ],
)
def test_a_transposed_convolution_whose_windows_tile_is_a_product(options, kind):
    model = nn.Sequential(up(16, 6, **options), norm(6), nn.ReLU())
    assert kernels_of(lambda x, model: model(x), model)[kind] == 1


def test_a_pyramid_adds_as_it_enlarges():
    def pyramid(x, down, last):
        middle = down(x)
        middle = middle + F.interpolate(down(middle), scale_factor=2)
        return last(F.relu(x + F.interpolate(middle, scale_factor=2))) * middle.mean()

    assert kernels_of(pyramid, conv(16, 16, 3, 2, 1), conv(16, 4, 1))["conv"] == 3


def test_a_head_of_transposed_convolutions_shuffles_only_its_last_few_channels():
    layers = up(16, 16, 2, 2), norm(16), nn.ReLU(), conv(16, 8, 1), nn.Tanh(), up(8, 1, 2, 2)
    head = nn.Sequential(*layers, nn.Sigmoid())
    assert kernels_of(lambda x, head: head(x), head)["conv"] == 3
    with paddle.no_grad(), profile() as times:
        native(lambda x: head(x), freeze=True)(paddle.to_tensor(floats(2, 16, 32, 24)))
    assert not [label for label in times if "where" in label or "tanh" in label]


@pytest.mark.parametrize("order", [1, -1])
def test_repeated_pixels_are_convolved_once(order):
    def neck(x, down, mix, last):
        larger = F.interpolate(down(x), scale_factor=2)
        mixed = F.silu(mix(paddle.concat([larger, x][::order], 1)))
        return last(F.interpolate(mixed, scale_factor=(1, 4)))

    layers = conv(16, 64, 3, 2, 1), conv(80, 24, 1), conv(24, 8, 1)
    assert kernels_of(neck, *layers)["conv"] == 4


def assert_same_with_specials(function, x, *layers):
    with paddle.no_grad():
        found, wanted = native(function, freeze=True)(x, *layers), function(x, *layers).numpy()
    slack = 1e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(found.numpy(), wanted, rtol=0, atol=slack)


@pytest.mark.parametrize("factor", [np.inf, -np.inf, np.nan, 0.0, 3e38, 1e-44])
@pytest.mark.parametrize("kind", [nn.Conv2D, nn.Conv2DTranspose])
def test_a_factor_that_is_out_of_range_is_not_folded(factor, kind):
    layer, factors = kind(2, 2, 3, bias_attr=False), paddle.create_parameter([2, 1, 1], "float32")
    factors.set_value(np.full([2, 1, 1], factor, "float32"))
    x = paddle.to_tensor(floats(1, 2, 5, 5) * (1e30 if abs(factor) < 1 else 1))
    assert_same_with_specials(lambda x: layer(x) * factor, x)
    assert_same_with_specials(lambda x: layer(x) * factors, x)


def test_the_fold_comes_and_goes_with_the_weights():
    model, x = nn.Sequential(conv(2, 2, 3), norm(2)), paddle.to_tensor(floats(1, 2, 5, 5))
    compiled = native(lambda x: model(x), freeze=True)
    for scale in (2.0, np.inf, 3.0):
        model[1].weight.set_value(np.float32([scale, 1]))
        with paddle.no_grad():
            np.testing.assert_allclose(compiled(x).numpy(), model(x).numpy(), atol=1e-5)


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_merged_convolutions_keep_the_nans_of_an_infinite_input(special):
    (x := floats(1, 4, 5, 5))[0, 0, 2, 2] = special
    x, wide, first, second = paddle.to_tensor(x), conv(4, 4, 3, 1, 1), conv(4, 4, 1), conv(4, 4, 1)
    assert_same_with_specials(lambda x: wide(x) + first(x) + x, x)
    assert_same_with_specials(lambda x: second(first(x)), x)
