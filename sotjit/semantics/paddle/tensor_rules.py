"""Rules for the methods and attributes that Paddle's tensors have in C++."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Reason
from sotjit.graph import strides
from sotjit.graph.ir import Var
from sotjit.graph.ops.updates import write_over
from sotjit.graph.sizes import Sym, product
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Attribute, Call
from sotjit.paddle_compat import tensors, traced
from sotjit.paddle_compat.framework import Place, VarType, item_size, parse_place
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.versions import Shape, TensorSize, tensor_dtype
from sotjit.semantics.paddle.item_rules import deferred_item
from sotjit.semantics.paddle.op_recorder import as_breaks
from sotjit.semantics.paddle.tensor_members import MEMBERS, set_stop_gradient
from sotjit.semantics.python import operators
from sotjit.semantics.python.builtin_rules import always_breaks
from sotjit.semantics.python.classes import plain_scalar
from sotjit.semantics.python.constant_folding import fold
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import FALSE, NONE, TRUE, Constant, Emitter, Opaque, Value, boolean, is_none
from sotjit.values.containers import Sequence
from sotjit.values.deferred import holds_one_number
from sotjit.values.tensors import Tensor

_RECORDED = """clone contiguous detach __add__ __radd__ __sub__ __rsub__
    __mul__ __rmul__ __div__ __rdiv__ __truediv__ __rtruediv__ __floordiv__ __rfloordiv__ __pow__
    __rpow__ __mod__ __rmod__ __matmul__ __rmatmul__ __gt__ __ge__ __lt__ __le__ __eq__ __ne__"""


def members(names: str) -> list[Any]:
    return [MEMBERS[name] for name in names.split()]


def _record(target: Any, t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return t.recorder.record(target, args, kwargs)


for _method in (*members(_RECORDED), traced.copy_to, tensors.get_item):
    rule(_method)(functools.partial(_record, _method))

always_breaks(graph_breaks.AUTOGRAD, *members("register_hook retain_grads gradient grad_fn"))
always_breaks(graph_breaks.TENSOR_VALUE, *members("__str__ __array__"), tensors.only_element)


@rule(MEMBERS["copy_"])
def copy_in(t: Tracer, tensor: Tensor, other: Value, blocking: Value = TRUE) -> Value | None:
    if not isinstance(other, Tensor) or blocking.cls is not bool or t.options.freeze:
        return None
    with t.recorder.grad_mode(False):
        t.recorder.record(write_over, (tensor, other), {})
    return Opaque(paddle.Tensor, t.origin(), graph_breaks.UNSUPPORTED, "the result of copy_")


@rule(inspect.unwrap(MEMBERS["set_value"]))
def set_value(t: Tracer, tensor: Tensor, value: Value) -> Value | None:
    return NONE if value is tensor else copy_in(t, tensor, value) and NONE


@rule(c_ops.full_)
def refill(
    t: Tracer, tensor: Tensor, sizes: Value, value: Value, kind: Value, place: Value
) -> Value | None:
    same = kind.python() == dtype(t, tensor).python() and tensor.var.meta.device == "cpu"
    if not (same and value.cls is float and "cpu" in str(place.python())):
        return None
    if not isinstance(sizes, Sequence) or [n.python() for n in sizes.forced()] != [*tensor.shape]:
        return None
    t.recorder.record(write_over, (tensor, value), {})
    return tensor


@rule(traced.set_item)
def set_item(t: Tracer, tensor: Tensor, index: Value, value: Value) -> Value:
    t.recorder.record(tensors.set_item, (tensor, index, value), {})
    return NONE


@rule(c_ops.assign_out_)
def assign_into(t: Tracer, value: Value, out: Value) -> Value | None:
    """Trace `assign(value, out)` as a write, unless it would resize `out` or give it a history."""
    if not (isinstance(value, Tensor) and isinstance(out, Tensor)) or t.options.freeze:
        return None
    new, old = value.var.meta, out.var.meta
    is_tracked = any(x.is_gradient or not x.var.meta.stop_gradient for x in (value, out))
    if (is_tracked and t.recorder.grad_enabled) or value is out or 0 in old.shape:
        return None
    if (new.dtype, new.device) != (old.dtype, old.device) or not t.heap.shapes.same(
        new.shape, old.shape
    ):
        return None
    with t.recorder.grad_mode(False):  # The copy is for a value that overlaps `out`.
        target = out if old.shape else t.recorder.run(c_ops.unsqueeze, out, [0])
        t.recorder.run(
            tensors.set_item, target, (slice(None),), t.recorder.run(c_ops.assign, value)
        )
    return out


@rule(MEMBERS["stop_gradient"])
def stop_gradient(t: Tracer, tensor: Tensor, value: Value | None = None) -> Value | None:
    current = tensor.var.meta.stop_gradient
    t.recorder.history.flag_reads[tensor.var] = len(t.heap.builder.nodes)
    if value is None:
        return boolean(current and not tensor.is_gradient)
    if value.cls is not bool:
        return None
    tensor.is_gradient = False
    if value.python() != current:
        t.recorder.record(set_stop_gradient, (tensor, value), {})
    return NONE


def getter(name: str) -> Any:
    """Register a rule for reading the tensor attribute `name`. Assigning to it breaks the graph."""

    def register(implementation: Any) -> Any:
        rule(MEMBERS[name])(lambda t, tensor, *new: None if new else implementation(t, tensor))
        return implementation

    return register


@getter("shape")
def shape(t: Tracer, tensor: Tensor) -> Sequence:
    reason = t.heap.shapes.reason_for_size
    unknown = Opaque(int, t.origin(), reason) if None in tensor.shape else NONE
    items = (unknown if size is None else t.heap.number(size) for size in tensor.shape)
    return Sequence(t.heap, Shape, items)


@getter("dtype")
def dtype(t: Tracer, tensor: Tensor) -> Value:
    return Constant(tensor_dtype(tensor.var.meta.dtype))


@getter("type")
def storage_type(t: Tracer, tensor: Tensor) -> Any:
    return tensor.var and Constant(VarType.DENSE_TENSOR)


@getter("place")
def place(t: Tracer, tensor: Tensor) -> Value:
    result = Place()
    result.set_place(parse_place(tensor.var.meta.device))
    return Constant(result)


def _of_input(name: str, t: Tracer, tensor: Tensor) -> Value | None:
    is_lasting = name == "name" and tensor.is_parameter
    if tensor.source and not is_lasting:
        t.heap.forbid_summaries()  # No reader tells whether it has been written since.
    if tensor.source and (is_lasting or not tensor.is_renamed):
        return t.heap.wrap(Attribute(tensor.source, name), getattr(tensor.real, name))
    if name != "name":
        return None
    generated = Opaque(str, t.origin(), graph_breaks.UNSUPPORTED, "a tensor's name")
    generated.truth = True  # Paddle makes one up when it is asked.
    return generated


for _name in ("name", "persistable", "is_leaf"):
    getter(_name)(functools.partial(_of_input, _name))

# Becoming a graph's input guards these.
rule(*members("is_dist is_sparse is_sparse_coo is_sparse_csr is_selected_rows"))(
    lambda t, tensor: tensor.var and FALSE
)
getter("process_mesh")(lambda t, tensor: tensor.var and NONE)
getter("data")(functools.partial(_record, MEMBERS["detach"]))
rule(MEMBERS["is_dense"])(lambda t, tensor: tensor.var and TRUE)
rule(tensors.is_initialized)(lambda t, tensor: None if {0, None} & {*tensor.shape} else TRUE)
rule(MEMBERS["ndim"].fget)(lambda t, tensor: Constant(len(tensor.shape)))
rule(MEMBERS["element_size"])(lambda t, tensor: Constant(item_size(dtype(t, tensor).python())))


@rule(MEMBERS["is_contiguous"])
def is_contiguous(t: Tracer, tensor: Tensor) -> Value | None:
    def of_input(var: Var) -> bool:
        given = t.heap.inputs[var]
        assert given.source
        answer = MEMBERS["is_contiguous"](given.real)
        test = Call(MEMBERS["is_contiguous"], (given.source,))
        t.heap.guards.require(Claim(given.source, "is contiguous", test, answer))
        return answer

    t.heap.forbid_summaries()
    answer = strides.is_contiguous(t.heap.builder, tensor.var, of_input)
    return None if answer is None else boolean(answer)


@rule(c_ops.view_shape)
def view(t: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    result = t.recorder.record(c_ops.view_shape, args, kwargs)
    if isinstance(result, Tensor) and not strides.can_view(t.heap.builder, result.var):
        raise Break(graph_breaks.STRIDED_VIEW)
    return result


@rule(traced.choose_cudnn)
def choose_cudnn(t: Tracer, tensor: Tensor, wanted: Value) -> Value:
    if tensor.var.meta.device == "cpu":
        return tensor
    return t.recorder.record(traced.choose_cudnn, (tensor, wanted), {})


@rule(traced.move)
def move(
    t: Tracer, tensor: Tensor, device: Value, dtype: Value, blocking: Value, copy: Value = NONE
) -> Any:
    # Only a cast is left if the device stays; the rest of `_to` swaps process-wide state about.
    here = tensor.var.meta.device
    named = plain_scalar(t, device, str) if issubclass(device.cls, str) else device
    stays = str(named.python()) in ("None", here, f"Place({here})")
    if not stays or not (blocking.cls is bool or is_none(blocking)) or operators.truth(t, copy):
        return None
    return t.call(t.heap.polyfill(_cast_in_place_of_to), tensor, dtype)


def _cast_in_place_of_to(tensor: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    if dtype is None or dtype == tensor.dtype:
        return tensor
    result = tensor.cast(dtype=dtype)
    result.stop_gradient = tensor.stop_gradient
    return result


class ElementCount(Constant):
    """The symbolic value of `tensor.size`: an int that can also be called to get the shape."""

    def __init__(self, t: Tracer, tensor: Tensor) -> None:
        total = product(tensor.shape)
        super().__init__(total.hint if isinstance(total, Sym) else total)
        self.cls, self.shape = TensorSize, shape(t, tensor)
        if isinstance(total, Sym):
            self.heap, self.sym, self.pending = t.heap, total, True

    def reconstruct(self, out: Emitter) -> str:
        return out.define(self, "{}({})", TensorSize, self.shape)


@rule(MEMBERS["size"].fget)
def size(t: Tracer, tensor: Tensor) -> Value:
    if None in tensor.shape:
        raise t.heap.shapes.needs_data()
    return t.heap.number(product(tensor.shape)) if TensorSize is int else ElementCount(t, tensor)


def call_size(t: Tracer, count: Value, dim: Value = NONE) -> Value | None:
    if not isinstance(count, ElementCount):
        return None
    whole = Sequence(t.heap, Shape, count.shape.items)
    return whole if dim.cls is type(None) else operators.get_item(t, whole, dim)


if TensorSize is not int:
    rule(TensorSize.__call__)(call_size)


def known_data(t: Tracer, tensor: Tensor, reason: Reason, name: str) -> Any:
    """The data of a tensor computed from constants and sizes. Any other tensor breaks the graph."""
    whole = tensor.constant and tensor.var.meta.dtype.startswith(("int", "bool"))
    with as_breaks(name):
        data = tensor.constant and t.heap.builder.contents(tensor.handle, as_formula=bool(whole))
    if data is None:
        raise Break(reason, name)
    return data


def _scalar(
    t: Tracer, tensor: Tensor, name: str, reason: Reason = graph_breaks.TENSOR_VALUE
) -> Value:
    if any(size != 1 for size in tensor.shape):
        raise Break(reason, name)
    return t.heap.number(known_data(t, tensor, reason, name).item())


def is_true(number: float) -> bool:
    """The truth of a tensor that holds this number. Paddle treats a negative one as false."""
    return number > 0


@rule(MEMBERS["__bool__"], MEMBERS["__nonzero__"])
def truth(t: Tracer, tensor: Tensor) -> Value:
    if tensor.is_parameter and tensor.source and holds_one_number(tensor):
        return boolean(_guard_on_truth(t, tensor))
    if not tensor.constant:
        raise Break(graph_breaks.BRANCH)
    answer = t.call(t.heap.polyfill(is_true), _scalar(t, tensor, "", graph_breaks.BRANCH))
    return boolean(operators.truth(t, answer))


def _guard_on_truth(t: Tracer, parameter: Tensor) -> bool:
    """Follow a branch on a parameter, as in `if self.alpha:`, until it changes sides."""
    assert parameter.source
    test, outcome = Call(_holds_true, (parameter.source,)), _holds_true(parameter.real)
    if t.heap.shapes.varies(parameter.source, outcome, place="truth"):
        raise Break(graph_breaks.BRANCH)
    t.heap.forbid_summaries()
    t.recorder.effects.read_by_guard(parameter)
    t.heap.guards.require(Claim(parameter.source, "is true", test, outcome))
    return outcome


def _holds_true(tensor: paddle.Tensor) -> bool:
    return is_true(MEMBERS["item"](tensor))


@rule(MEMBERS["item"])
def item(t: Tracer, tensor: Tensor, *position: Value) -> Value:
    if not (tensor.constant or position):
        return deferred_item(t, tensor, "item()")
    if not tensor.constant or [at.python() for at in position] not in ([], [0]):
        raise Break(graph_breaks.TENSOR_VALUE, "item()")
    return _scalar(t, tensor, "item()")


def _convert(function: Any, t: Tracer, tensor: Tensor) -> Value:
    name = f"{function.__name__}()"
    if not (tensor.constant or tensor.shape or function is operator.index):
        return fold(t, function, deferred_item(t, tensor, name))
    if not tensor.constant or (tensor.shape and function is not operator.index):
        raise Break(graph_breaks.TENSOR_VALUE, name)
    number = _scalar(t, tensor, name)
    return number if number.cls is int and function is not float else fold(t, function, number)


for _function in (int, float, operator.index):
    rule(MEMBERS[f"__{_function.__name__}__"])(functools.partial(_convert, _function))


@rule(MEMBERS["__format__"])
def format_tensor(t: Tracer, tensor: Tensor, spec: Value) -> Value:
    if tensor.shape:
        raise Break(graph_breaks.TENSOR_VALUE, "formatting")
    return fold(t, format, deferred_item(t, tensor, "formatting"), spec)


@rule(MEMBERS["tolist"])
def to_list(t: Tracer, tensor: Tensor) -> Value:
    def value(data: Any) -> Value:
        return (
            Sequence(t.heap, list, map(value, data)) if type(data) is list else t.heap.number(data)
        )

    return value(known_data(t, tensor, graph_breaks.TENSOR_VALUE, "tolist()").tolist())
