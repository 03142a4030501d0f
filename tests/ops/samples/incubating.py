"""Samples of the ops under `paddle.incubate`."""

from paddle import incubate


def scores(d):
    return d.tensor([d.count(1, 3), 2, side := d.count(2, 6), side], low=-2, high=2)


SAMPLES = {
    "fused_softmax_mask": lambda d: (
        incubate.softmax_mask_fuse,
        x := scores(d),
        d.tensor([x.shape[0], 1, *x.shape[2:]], low=-2, high=0),
    ),
}
