"""Decides which probes a model is explored on, and whether what they find is enough to export."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence

from sotjit.backends.native.target import Target
from sotjit.errors import ExportError, SotjitWarning
from sotjit.exporting.exploration import FEW_TURNS, MANY_TURNS, Explorer
from sotjit.exporting.probes import Probe, Probes
from sotjit.exporting.sites import Sites
from sotjit.exporting.sources import Source, Untraceable
from sotjit.saved.program import Ops, Spec, statements

_MOST_FOR_TINY_IMAGES = 3  # Fragments.
_EXAMPLES_HINT = "Give sizes that it accepts, with `examples` or `--shape`."


def cover(source: Source, targets: Mapping[str, Target], examples: Sequence[Probe]) -> Sites:
    """Compile the fragments that the examples need, and then those for all other sizes."""
    sites = Sites(source, targets, len(examples))
    program, explorer = source.program, Explorer(sites)
    specs = {x: spec for x in program.inputs.values() if (spec := program.specs[x.number])}
    probes = Probes(specs)
    is_dynamic = source.options.dynamic is not False
    if (probes.batch or probes.lengths) and not (is_dynamic or examples):
        raise ValueError("dynamic=False needs examples, as the model has open sizes")
    for example in examples:
        if not explorer.reaches_end(example, MANY_TURNS):
            raise ExportError(f"for {_described(sites, example)}, {_worst(sites.met)}")
    base = examples[0] if examples else _first_base(explorer, probes.bases())
    for size, probe in probes.batches(base).items() if is_dynamic else ():
        known = sites.count
        explorer.reaches_end(probe, MANY_TURNS if size <= 2 else FEW_TURNS)
        if sites.count > known and size > 2:
            probes.batch_sizes.append(size)
    for probe in probes.usual(base) if is_dynamic else ():
        explorer.reaches_end(probe, FEW_TURNS)
    _require_open_sizes(sites)
    holes = [x for x in dict.fromkeys(sites.met) if not x.is_invalid]
    unusual = [x for x in probes.unusual(base) if is_dynamic and not probes.is_degenerate(x)]
    for probe in itertools.filterfalse(probes.is_tiny, unusual):
        explorer.reaches_end(probe, FEW_TURNS)
    _cover_tiny_images(explorer, filter(probes.is_tiny, unusual))
    _require_all_ops(sites)
    for hole in dict.fromkeys(map(str, holes)):
        message = f"the export of {source.name} refuses some sizes, for which {hole}"
        warnings.warn(message, SotjitWarning, stacklevel=4)
    return sites


def _first_base(explorer: Explorer, candidates: Iterable[Probe]) -> Probe:
    sites, message = explorer.sites, None
    for probe in candidates:
        sites.met.clear()
        if explorer.reaches_end(probe, MANY_TURNS):
            return probe
        if not all(error.is_invalid for error in sites.met):
            raise ExportError(_worst(sites.met))
        message = message or f"for {_described(sites, probe)}, {_worst(sites.met)}"
    raise ExportError(f"{message}. No other size that was tried works either. {_EXAMPLES_HINT}")


def _cover_tiny_images(explorer: Explorer, probes: Iterable[Probe]) -> None:
    """Windows jut out of a few pixels in many ways, so these get few and cheap fragments."""
    sites, source = explorer.sites, explorer.sites.source
    # Each frozen fragment has its own packed convolutions, but the others share the originals.
    if not (source.options.rounds_weights or source.has_integer_weights):
        sites.options = dataclasses.replace(source.options, freeze=False)
    limit = sites.count + _MOST_FOR_TINY_IMAGES
    for probe in itertools.takewhile(lambda _: sites.count < limit, probes):
        explorer.reaches_end(probe, FEW_TURNS)


def _require_open_sizes(sites: Sites) -> None:
    for reason in sites.overflows:
        raise ExportError(
            f"{reason}. Fix that size in `input_spec`, or pass `dynamic=False` and the sizes that "
            "you need as `examples`."
        )


def _require_all_ops(sites: Sites) -> None:
    """Raise if a side of a branch or the body of a loop has no code at all."""
    for ops in statements(sites.source.program.body):
        if isinstance(ops, Ops) and ops not in sites.passed:
            failures = (x for (own, _), each in sites.failures.items() if own is ops for x in each)
            raise ExportError(_worst([x.error for x in failures]))


def _worst(errors: Sequence[Untraceable]) -> str:
    """The first that is not the fault of the sizes, or else the first."""
    fallback = "an op reads an array of tensors beyond its end"
    return str(min(errors, key=lambda error: error.is_invalid, default=fallback))


def _described(sites: Sites, probe: Probe) -> str:
    inputs = sites.source.program.inputs
    return ", ".join(f"{name} = {Spec(*probe[slot][:2])}" for name, slot in inputs.items())
