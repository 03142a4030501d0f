"""Finds the shapes and dtypes of a new node's results, for the graph builder.

They come from the first of these that applies:

1. The op's shape rule is certain. Nothing runs, and sizes stay symbolic.
2. The rule gives sizes but is not certain. The op runs eagerly on operands from a dry run, and the
   rule's symbolic sizes are kept if they agree with the real ones.
3. There is no rule, or it declines. The op runs eagerly, and either the symbols in its arguments
   are specialised or its result sizes are taken to depend on data.

A size that depends on data becomes a symbol that its node defines (data_sizes.py), with a hint from
a dry run. If the assumptions allow no such symbol, it stays unknown, and so do the results of all
ops on that tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from sotjit.graph import (
    eager_probe,
    shape_inference,
    size_definitions,
    tapes,
)
from sotjit.graph.aliases import AliasSets
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.constant_propagation import ConstantTensor
from sotjit.graph.dry_run import DryRun, NoData
from sotjit.graph.eager_probe import Result
from sotjit.graph.ir import Node, Var, leaves, map_leaves
from sotjit.graph.sizes import Sym
from sotjit.host.interrupts import reraise_if_signalled


class NotCapturable(Exception):
    """An op call cannot be represented as a node of the graph."""


class NeedsData(NotCapturable):
    """An op call needs a tensor's data at trace time, as for a size. The message says what for."""


class NeedsSize(NotCapturable):
    """The number or rank of an op's results depends on a size that is unknown until run time."""


class Fails(NotCapturable):
    """An op call raises in eager mode too. The eager exception is `__cause__`."""


@dataclass(eq=False)
class TensorHandle:
    """Stands for one tensor object while a graph is built. In-place ops give it a new `var`."""

    var: Var
    constant: ConstantTensor | None = None


class ResultInference:
    """Infers the results of the next node, given the `nodes` of the graph so far.

    `observed` caches the results of eager runs by call number, for a later builder that gets the
    same calls. With `allows_unknown_sizes`, an op with no shape rule gets unknown result sizes once
    specialising on them has caused recompiles. With `checks`, every op is also run eagerly and
    compared with its shape rule.
    """

    # Says of a node that no rule covers whether its result sizes should be unknown from the start.
    prefers_unknown: Callable[[Node], bool] | None = None

    def __init__(
        self,
        assumptions: Assumptions,
        observed: dict[int, Any] | None = None,
        allows_unknown_sizes: bool = False,
        checks: bool = False,
    ) -> None:
        self.assumptions, self.allows_unknown_sizes, self.checks = (
            assumptions,
            allows_unknown_sizes,
            checks,
        )
        self.observed = {} if observed is None else observed
        self.nodes: list[Node] = []
        self.alias_sets = AliasSets()
        self.dry_run = DryRun(self.nodes, self.alias_sets)
        self.calls = 0

    def constant(self, tensor: TensorHandle) -> ConstantTensor | None:
        """What constant propagation knows of a tensor. None if its memory has been written."""
        constant = tensor.constant
        return None if not constant or self.alias_sets[tensor.var].is_written else constant

    def contents(self, tensor: TensorHandle, as_formula: bool = True) -> np.ndarray | None:
        """A constant tensor's elements as an array of numbers and `Sym`s, or None if unknown.

        Without a formula for the elements, the symbols that they depend on are specialised. If
        that has already caused recompiles, the elements count as unknown instead.
        """
        if not (constant := self.constant(tensor)) or tensor.var.meta.dtype == "bfloat16":
            return None
        if as_formula and constant.formula is not None:
            return constant.formula
        if (symbols := self._open_symbols(constant)) and self.allows_unknown_sizes:
            node = next(each for each in reversed(self.nodes) if tensor.var in each.outputs)
            where = "contents", node.filename, node.lineno
            if self.assumptions.keeps_changing(where, tuple(symbol.hint for symbol in symbols)):
                return None
        for symbol in symbols:
            self.assumptions.specialise(symbol)
        with _eager_errors():
            return self.dry_run.contents(tensor.var).numpy().astype(object)

    def _open_symbols(self, constant: ConstantTensor) -> list[Sym]:
        """The symbols of a constant tensor that have not been specialised."""
        symbols = sorted(constant.symbols, key=repr)
        return [symbol for symbol in symbols if isinstance(self.assumptions.simplify(symbol), Sym)]

    def _sizes_in(self, tensor: TensorHandle, is_optional: bool) -> np.ndarray | None:
        """A tensor's elements for a shape rule. If it can do without, no symbol is specialised."""
        constant = self.constant(tensor)
        if not (constant and constant.formula is None and self._open_symbols(constant)):
            return self.contents(tensor)
        if is_optional and self.assumptions.defines_sizes:
            return None
        if (data := self.contents(tensor)) is None:
            raise NeedsData("a size")
        return data

    def _find_results(
        self, node: Node, operands: Mapping[Var, TensorHandle], real_results: list[paddle.Tensor]
    ) -> Any:
        """Infer a node's results as nested `Result`s, from its shape rule or an eager run.

        If the op had to run, its real tensors are appended to `real_results`.
        """
        inferred = shape_inference.infer(
            node, self.assumptions, lambda var, flag: self._sizes_in(operands[var], flag)
        )
        if not node.op.has_results:
            if not (inferred and inferred.certain):
                raise NotCapturable
            return []
        if node.random:
            if inferred is None:
                raise NotCapturable
            node.fallible |= not inferred.certain
            node.rule_applies = inferred.certain
            return inferred.results
        if inferred and inferred.certain:
            if self.checks:
                self._check(node, inferred, real_results)
            return inferred.results
        observed = self._observe(node, real_results)
        if inferred and (merged := shape_inference.with_symbolic_sizes(observed, inferred)):
            shape_inference.specialise_single_elements(node, self.assumptions)
            node.fallible |= any(None in result.meta.shape for result in leaves(merged))
            return merged
        node.rule_applies = False
        return self._without_rule(node, operands, observed)

    def _with_data_sizes(
        self,
        node: Node,
        operands: Mapping[Var, TensorHandle],
        found: Any,
        real_results: list[paddle.Tensor],
    ) -> Any:
        """A node's results, with new symbols for their unknown sizes if those can have hints."""
        if not any(isinstance(x, Result) and None in x.meta.shape for x in leaves(found)):
            return found
        if node.random or any(None in var.meta.shape for var in operands):
            return found
        try:
            observed = self._observe(node, real_results)
        except NotCapturable:
            return found
        constants = [*map(self.constant, operands.values())]
        is_constant = all(x and not x.symbols for x in constants) and not any(
            isinstance(leaf, Sym) for leaf in leaves((node.args, node.kwargs))
        )
        return size_definitions.define(node, found, observed, self.assumptions, is_constant)

    def _check(
        self, node: Node, inferred: shape_inference.Inferred, real_results: list[paddle.Tensor]
    ) -> None:
        """Run a node eagerly, and raise `WrongSchema` if its shape rule disagrees."""
        try:
            shape_inference.check(node, self._observe(node, real_results), inferred)
        except Fails as error:
            if not any(each.fallible for each in (*self.nodes, node)):
                shape_inference.check(node, error.__cause__, inferred)
        except NotCapturable:
            pass  # There is no data to check it on.

    def _observe(self, node: Node, real_results: list[paddle.Tensor]) -> Any:
        """Run a node eagerly on operands from a dry run, and describe its results."""
        if self.calls not in self.observed:
            with _eager_errors():
                operands = self.dry_run.operands(node)
                found = eager_probe.run(node, operands)
            self.observed[self.calls] = eager_probe.describe(found, operands)
            real_results += leaves(found)
        return self.observed[self.calls]

    def _without_rule(self, node: Node, operands: Mapping[Var, TensorHandle], observed: Any) -> Any:
        """The results of a node that no shape rule covers, given those of one eager run.

        The observed sizes hold only for this call. So either the symbols in the arguments are
        specialised, or the result sizes are left unknown.
        """
        unknown = any(None in var.meta.shape for var in operands)
        if unknown and node.op.ranked_by_sizes:
            raise NeedsSize
        if not (unknown or node.op.sized_by_data):
            numbers = [*leaves((node.args, node.kwargs))]
            numbers += [size for var in operands for size in var.meta.shape]
            numbers += [
                s
                for x in operands.values()
                if x.constant and node.op.rule
                for s in x.constant.symbols
            ]
            symbols = [number for number in numbers if isinstance(number, Sym)]
            if any(map(self.assumptions.depends_on_data, symbols)):
                if node.op.ranked_by_sizes:
                    raise NeedsSize
                node.fallible = True
            elif symbols and self.prefers_unknown and self.prefers_unknown(node):
                node.fallible = True
            elif not (symbols and self._leaves_unknown(node, observed)):
                for symbol in symbols:
                    self.assumptions.specialise(symbol)
                return observed
        if node.op.writes and not node.op.view:
            return observed.with_shape(node.writes[0].meta.shape)
        return map_leaves(_of_unknown_size, observed)

    def _leaves_unknown(self, node: Node, observed: Any) -> bool:
        """Whether to leave a node's result sizes unknown instead of specialising its symbols.

        That is so if all results are scalars, if they can be checked to have their operands' sizes,
        or if specialising here would cause recompiles.
        """
        shapes = [leaf.meta.shape for leaf in leaves(observed) if isinstance(leaf, Result)]
        if node.params is not None or node.writes or len(shapes) > 3:
            return False
        if self.assumptions.defines_sizes:
            is_futile = self.allows_unknown_sizes and self.assumptions.symbols_vary
            if is_futile or size_definitions.copies_sizes(node, observed):
                return True
        where = node.filename, node.lineno
        changes = self.allows_unknown_sizes and self.assumptions.keeps_changing(where, str(shapes))
        return changes or not any(shapes)

    def _flags_of_gradients(
        self, node: Node, real_results: list[paddle.Tensor]
    ) -> list[bool | None]:
        """The `stop_gradient` of each gradient that a node returns, or None if there is none.

        Schemas say where first-order gradients flow. Other cases need an eager run to find out.
        """
        args = tapes.gradient_args(node)
        outputs, wrt, blocked, create = args.outputs, args.wrt, args.blocked, args.create_graph
        tape = tapes.tape_of(self.nodes, node)
        reached = {
            *outputs,
            *(var for each in tape for var in tapes.differentiable_inputs(each)),
        } - {*blocked}
        flags = [True if var in reached else None for var in wrt]
        is_known = all(x.rule_applies and x.op.rule and not tapes.is_gradients(x) for x in tape)
        if any(None in var.meta.shape for each in (*tape, node) for var in each.inputs):
            if (
                create
                or any(map(tapes.is_gradients, tape))
                or any(None in x.meta.shape for x in wrt)
            ):
                raise NeedsSize
        elif create or blocked or not is_known:
            if self.calls not in self.observed:
                with _eager_errors():
                    real_results += eager_probe.call(node, self.dry_run.operands(node), create)
                self.observed[self.calls] = [
                    x if x is None else x.stop_gradient for x in real_results
                ]
            return list(self.observed[self.calls])
        return flags


@contextlib.contextmanager
def _eager_errors() -> Iterator[None]:
    """Turn an exception of an eager run into `Fails`, and missing data into `NotCapturable`."""
    try:
        yield
    except NoData:
        raise NotCapturable from None
    except Exception as error:
        reraise_if_signalled(error)
        raise Fails from error


def _of_unknown_size(leaf: object) -> object:
    return leaf.with_shape((None,) * len(leaf.meta.shape)) if isinstance(leaf, Result) else leaf
