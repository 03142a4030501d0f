"""Writes the pickles that test_old_pickles.py loads, each with the results that it gave.

Run it under Python 3.11, with a built checkout of the commit in RELEASE:

    PYTHONPATH=RELEASE:tests python tests/compatibility/write_pickles.py COMMIT

Paddle cannot pickle what `to_static` returns, nor a Layer whose static `forward` has been called.
"""

import functools
import pickle
import sys

import paddle
from compatibility import pickled_models as models

import sotjit
from sotjit import symbolic_translate


def targets():
    yield "layer", symbolic_translate(models.Net())
    yield "layer_inside_a_layer", paddle.nn.Sequential(symbolic_translate(models.Net()))
    yield "layer_with_a_decorated_forward", models.DecoratedNet()
    yield "layer_with_a_static_forward", models.StaticNet()
    yield "layer_decorated_over_a_static_forward", symbolic_translate(models.StaticNet())
    yield "method", symbolic_translate(models.Net().encode)
    yield "method_decorated_in_its_class", models.DecoratedNet().forward
    yield "function", symbolic_translate(models.gate)
    yield "function_by_name", models.decorated_gate
    yield "partial", symbolic_translate(functools.partial(models.gate, gain=0.5))
    yield "callable_object", symbolic_translate(models.Gate(1.5))
    for name, options in models.OPTIONS.items():
        plain = models.Net() if name.startswith("layer") else models.gate
        yield name, symbolic_translate(plain, **options)


def main():
    paddle.seed(0)
    sotjit.install()
    folder = models.FOLDERS[sys.argv[1]]
    folder.mkdir(exist_ok=True)
    for name, target in targets():
        if name == "layer_with_a_static_forward":
            results = models.output_and_gradient(pickle.loads(pickle.dumps(target)))
        else:
            models.output_and_gradient(target, rows=3)
            results = models.output_and_gradient(target)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((target, results)))


if __name__ == "__main__":
    main()
