"""A value that only `item()` reads needs no tensor."""

import paddle
import pytest

import sotjit


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "bool"])
@pytest.mark.parametrize("keeps", [False, True])
def test_item_gives_eagers_number(dtype, keeps):
    def read(x):
        y = (x.max() * -1.7).astype(dtype) if keeps else None
        return (y.item(), y.tolist()) if keeps else (x.max() * -1.7).astype(dtype).item()

    sotjit.reset()
    x, compiled = (
        paddle.to_tensor([1.5, 2e9]) / 2,
        sotjit.symbolic_translate(read, backend="native"),
    )
    with sotjit.record() as report:
        assert repr(compiled(x)) == repr(read(x))
    assert bool(report.graphs[0].numbers) != keeps
