"""Writes the pickles that test_old_pickles.py loads, each with the results that it gave.

Run it under Python 3.11, with a built checkout of the commit in RELEASE:

    PYTHONPATH=RELEASE:tests python tests/compatibility/write_pickles.py COMMIT

It keeps the files that exist.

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


def placement_targets():
    def sharded():
        return sotjit.shard(paddle.nn.Linear(4, 2), models.STRATEGY)

    yield "sharded_layer", sharded()
    yield "layer_with_a_sharded_layer", symbolic_translate(paddle.nn.Sequential(sharded()))
    yield "layer_with_a_shard_guard", symbolic_translate(models.GuardedNet())


def write(folder, named_targets):
    folder.mkdir(exist_ok=True)
    for name, target in named_targets:
        if (path := folder / f"{name}.pickle").exists():
            continue
        if name == "layer_with_a_static_forward":
            results = models.output_and_gradient(pickle.loads(pickle.dumps(target)))
        else:
            models.output_and_gradient(target, rows=3)
            results = models.output_and_gradient(target)
        path.write_bytes(pickle.dumps((target, results)))


def main():
    paddle.seed(0)
    sotjit.install()
    write(models.FOLDERS[sys.argv[1]], targets())
    write(models.PLACEMENT_FOLDERS[sys.argv[1]], placement_targets())


if __name__ == "__main__":
    main()
