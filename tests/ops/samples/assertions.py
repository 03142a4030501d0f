"""Samples of a program's own test of its data."""


def asserting(x):
    assert (x > -2).all()
    return x + 1


SAMPLES = {"assertion": lambda d: (asserting, d.tensor(d.shape(0, 2)))}
