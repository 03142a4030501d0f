"""Parts of a concatenation or a padding are computed in place, and the results stay eager's."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.native_comparison import assert_close, check, floats, native

import sotjit
from sotjit.backends.native.runtime.profile import profile


def loops_of(function, *layers, **options):
    """The labels of the loops that a call runs, whose results are checked at two sizes."""
    sotjit.reset()
    compiled = native(function, freeze=True, **options)
    with paddle.no_grad():
        for sides in (24, 20), (18, 26):
            x = paddle.to_tensor(floats(2, 16, *sides))
            compiled(x, *layers)
            with profile() as times:
                found = compiled(x, *layers)
            assert_close([found.numpy()], [function(x, *layers).numpy()])
    return [label for label in times if label.startswith("loop") for _ in times[label]]


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2D(
        inputs, outputs, size, padding=size // 2, bias_attr=nn.initializer.Normal(), **options
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_write_their_parts_with_their_epilogues(dynamic):
    def block(x, stem, *layers):
        parts = [F.relu(stem(x))]
        for layer in layers[:-1]:
            parts.append(F.relu(layer(parts[-1])))
        inner = paddle.concat([F.max_pool2d(parts[0], 3, 1, 1), *parts[:2]], 1)
        return layers[-1](paddle.concat([inner, *parts[2:]], 1)).mean([2, 3])

    layers = conv(16, 32), conv(32, 16, 3), conv(16, 16, 3, groups=16), conv(16, 20), conv(116, 8)
    assert not [x for x in loops_of(block, *layers, dynamic=dynamic) if "where" in x]
    plain = lambda x, stem: stem(x).mean([2, 3])
    expected = len(loops_of(plain, conv(16, 8), dynamic=dynamic))
    assert len(loops_of(block, *layers, dynamic=dynamic)) == expected


def test_a_padded_result_is_written_in_place():
    def block(x, first, second):
        return second(F.pad(F.relu(first(x)), [0, 1, 2, 1], value=0.5))

    assert not [
        x for x in loops_of(block, conv(16, 16), conv(16, 8, 3), dynamic=True) if "where" in x
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_parts_with_other_readers_keep_their_gradients(dynamic):
    def function(x, y):
        a, b = x.exp(), y.tanh()
        whole = paddle.concat([a, b, a, F.pad(b, [0, 0, 1, 2, 3, 0])[:, 3:]], -1)
        return whole * 2, a.sum(1), b.flatten(1) + 1, paddle.concat([a.mT, b.mT], 1)

    check(function, floats(3, 40, 48), floats(3, 40, 64), dynamic=dynamic)
