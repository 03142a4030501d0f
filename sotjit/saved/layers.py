"""Lets the tracer follow a Layer from `paddle.jit.load`, as if its program were its `forward`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.paddle_compat import jit
from sotjit.saved import as_python, importer
from sotjit.saved.program import Unsupported
from sotjit.semantics import calls
from sotjit.semantics.python import attributes, operators
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import Object, Value
from sotjit.values.containers import Sequence as SequenceValue
from sotjit.values.tensors import Tensor

Forward = Callable[[Any, Sequence[Any]], Any]

# By what holds the program, and then by whether the Layer trains.
_forwards: weakref.WeakKeyDictionary[Any, dict[bool, Forward]] = weakref.WeakKeyDictionary()


@rule(jit.run_loaded_layer)
def run_loaded(t: Tracer, layer: Value, inputs: SequenceValue, holder: Object, name: Value) -> Any:
    t.heap.require_same(holder)
    trains = not operators.truth(t, attributes.get_attribute(t, layer, jit.IS_TEST_ATTRIBUTE))
    dtypes = [x.var.meta.dtype if isinstance(x, Tensor) else None for x in inputs.forced()]
    if dtypes != [value.dtype.name.lower() for value in holder.real.input_vars]:
        raise Break(
            graph_breaks.UNSUPPORTED, "a loaded Layer with inputs other than its own tensors"
        )
    if trains and not holder.real.support_train:
        raise Break(graph_breaks.UNSUPPORTED, "training a Layer that was not saved for it")
    forwards = _forwards.setdefault(holder.real, {})
    if trains not in forwards:
        try:
            forwards[trains] = _forward(holder.real, trains)
        except Unsupported as error:
            raise Break(graph_breaks.UNSUPPORTED, f"a loaded Layer, as {error},") from None
    return calls.resolve(t, t.heap.polyfill(forwards[trains]), [layer, inputs], {})


def _forward(holder: Any, trains: bool) -> Forward:
    outputs = [("", value) for value in holder.output_vars]
    program = importer.convert(holder.infer_program, outputs, holder.input_vars, trains)
    function = as_python.function_of(program, "<a loaded Layer>")
    keys = jit.loaded_weight_keys(holder, program.weights)
    flags = tuple(value.stop_gradient for value in holder.output_vars)

    def forward(layer: Any, inputs: Sequence[Any]) -> Any:
        """Run the loaded program as Paddle does: with the saved flags, and no gradients in eval
        mode.
        """
        weights = jit.loaded_weights(layer, keys)
        if trains:
            results = function(inputs, weights)
        else:
            with paddle.no_grad():
                results = function(inputs, weights)
        for result, flag in zip(results, flags):
            if result.stop_gradient != flag:
                result.stop_gradient = flag
        return results[0] if len(results) == 1 else results

    return forward
