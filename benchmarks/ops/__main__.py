"""Time single ops of linear algebra, detectors and statistics, as eager calls and compiled."""

import argparse
import time
from collections.abc import Callable, Iterator

import paddle
import paddle.nn.functional as F
from paddle import linalg
from paddle.vision import ops

import sotjit
from benchmarks.harness import pages

Case = tuple[str, str, Callable[..., object], *tuple[paddle.Tensor, ...]]


def definite(count: int, order: int) -> paddle.Tensor:
    x = paddle.randn([count, order, order])
    return x @ x.mT / order + paddle.eye(order)


def regions(function: Callable[..., object], channels: int) -> Case:
    corners, counts = paddle.rand([128, 2]) * 30, paddle.to_tensor([64, 64], "int32")
    boxes = paddle.concat([corners, corners + 3 + paddle.rand([128, 2]) * 17], 1)
    images, size = paddle.randn([2, channels, 50, 50]), f"128 boxes, {channels} channels"
    return function.__name__, size, lambda *xs: function(*xs, 7), images, boxes, counts


def native_cases() -> Iterator[Case]:
    for name, function, orders in (
        ("cholesky", linalg.cholesky, (32, 256)),
        ("triangular_solve", lambda x: linalg.triangular_solve(x, x), (32, 512)),
        ("solve", lambda x: linalg.solve(x, x[..., :2]), (32, 256)),
        ("inverse", linalg.inv, (32, 96)),
    ):
        for count, order in zip((2000, 64, 1), (4, *orders)):
            yield name, f"{count} of order {order}", function, definite(count, order)
    for name in ("lgamma", "digamma", "erfinv", "atan"):
        yield name, "100,000 numbers", getattr(paddle, name), paddle.rand([100_000])
    yield regions(ops.roi_align, 64)
    yield regions(ops.roi_pool, 64)
    tree = lambda x, labels, weight: F.hsigmoid_loss(x, labels, 10_000, weight)
    words = paddle.randn([256, 128]), paddle.randint(0, 10_000, [256]), paddle.randn([9999, 128])
    yield "hsigmoid_loss", "256 of 10,000 words", tree, *words
    operands = map(paddle.randn, ([2, 64, 28, 28], [2, 18, 26, 26], [64, 64, 3, 3]))
    yield "deformable_conv", "2 images of 28x28, 64 channels", ops.deform_conv2d, *operands


def eager_cases() -> Iterator[Case]:
    for name in ("eigh", "lu", "qr", "svd"):
        for count, order in ((1, 4), (64, 32)):
            yield name, f"{count} of order {order}", getattr(linalg, name), definite(count, order)
    numbers = paddle.rand([100, 1000])
    yield "median", "100 rows of 1,000", lambda x: paddle.median(x, 1), numbers
    yield "renorm", "100 rows of 1,000", lambda x: paddle.renorm(x, 2, 0, 1), numbers
    for name in ("histogram", "i0e"):
        yield name, "100,000 numbers", getattr(paddle, name), numbers
    yield "polygamma", "100,000 numbers", lambda x: paddle.polygamma(x, 2), numbers
    yield regions(ops.psroi_pool, 98)
    yield from whole_losses()


def whole_losses() -> Iterator[Case]:
    """Losses that are one op, each followed by the least that a network computes before it."""
    boxes, labels = paddle.rand([8, 20, 4]) / 2, paddle.randint(1, 20, [8, 20], "int32")
    yolo = lambda *xs: ops.yolo_loss(*xs, [10, 13, 16, 30, 33, 23], [0, 1, 2], 20, 0.7, 32)
    yield (
        "yolo_loss",
        "8 images of 26x26, 20 classes",
        yolo,
        paddle.randn([8, 75, 26, 26]),
        boxes,
        labels,
    )
    operands = map(paddle.randn, ([8, 256, 26, 26], [512, 256, 3, 3]))
    yield "conv2d", "The last 3x3 layer of that YOLOv3 head, native", F.conv2d, *operands
    lengths = [paddle.full([8], n, "int32") for n in (100, 20)]
    yield (
        "warprnnt",
        "8 of 100 frames and 20 labels",
        F.rnnt_loss,
        paddle.randn([8, 100, 21, 64]),
        labels,
        *lengths,
    )
    operands = map(paddle.randn, ([8, 100, 21, 320], [320, 64]))
    yield "linear", "That transducer's joint layer, native", F.linear, *operands
    distance = lambda x, y, n: F.loss.edit_distance(x, y, input_length=n, label_length=n)
    texts = (paddle.randint(0, 30, [64, 25]) for _ in range(2))
    yield (
        "edit_distance",
        "64 pairs of 25 letters",
        distance,
        *texts,
        paddle.full([64], 25, "int64"),
    )


def microseconds(function: Callable[..., object], operands: list[paddle.Tensor]) -> str:
    """The least CPU time of a call, over a tenth of a second."""
    function(*operands)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.1:
        start = time.process_time()
        function(*operands)
        times.append(time.process_time() - start)
    return f"{min(times) * 1e6:,.0f}"


def row(case: Case) -> list[str]:
    name, size, function, *operands = case
    compiled = sotjit.symbolic_translate(lambda *xs: function(*xs), backend="native")
    sotjit.reset()
    return [f"`{name}`", size, *(microseconds(each, operands) for each in (function, compiled))]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ops", description=__doc__)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the tables in docs/")
    options, header = parser.parse_args(), ["Op", "Size", "Eager (µs)", "Compiled (µs)"]
    paddle.seed(0)
    for section, cases in (("native times", native_cases), ("eager times", eager_cases)):
        print(table := pages.table(header, map(row, cases()), labels=2), end="\n\n")
        if options.update_docs:
            pages.write_section(pages.DOCS / "ops.md", section, table)


if __name__ == "__main__":
    main()
