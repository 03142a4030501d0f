"""Exports a model as a folder that runs with no Paddle."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import paddle

from sotjit import config, disk_cache, errors
from sotjit.api import to_static
from sotjit.api.loading import load
from sotjit.backends.native.runtime import packed_weights
from sotjit.config import Options
from sotjit.exporting import folder as folders
from sotjit.exporting import linking, specs
from sotjit.exporting import targets as known_targets
from sotjit.exporting.functions import FunctionSource
from sotjit.exporting.saved_models import SavedSource
from sotjit.exporting.sources import Source
from sotjit.host import locks
from sotjit.paddle_compat import patches, pir
from sotjit.runtime.wrappers import undecorated
from sotjit.saved.model import eager_inference
from sotjit.saved.program import Unsupported


def export(
    source: Any,
    folder: str | os.PathLike[str],
    input_spec: Sequence[Any] | None = None,
    targets: Iterable[str] | None = None,
    *,
    examples: Sequence[Any] = (),
    feed_list: Sequence[Any] | None = None,
    fetch_list: Sequence[Any] | None = None,
    backend: str = "auto",
    full_graph: bool = True,
    dynamic: bool | None = None,
    freeze: bool = True,
    precision: str = "fp32",
    fast_math: bool = False,
    weights: str | None = None,
) -> None:
    """Compile a model into a Python package that needs only NumPy, with a library for C.

    Args:
        source: What `load` takes, or a Layer or a function.
        folder: The package. It must be missing, empty, or an earlier export.
        input_spec: An `InputSpec` for each argument, with None for each open size. A saved model
            needs one only to change the sizes that it declares.
        targets: The CPUs to hold code for, such as "avx2" or "neon". By default, AVX2 and
            AVX-512, or NEON on ARM.
        examples: Calls that must work, each a list or a dict of arrays or shapes. Code is tuned for
            the first. With `dynamic=False`, the export takes only their sizes.

    The other options are those of `load`. An export is always one whole graph.
    """
    options = Options(backend, full_graph, dynamic, freeze, precision, fast_math, weights)
    options.require_frozen()
    config.require("the backend of an export", backend, ("auto", "native"))
    config.apply_environment()
    errors.check_paddle_version()
    if not isinstance(input_spec, list | tuple | None):
        raise TypeError(f"input_spec must be a list, not a {type(input_spec).__name__}")
    folders.require_replaceable(path := Path(folder).resolve())
    linking.require_compiler()
    settings = vars(options) | {"full_graph": True, "dynamic": None if dynamic else dynamic}
    del settings["threads"]
    packed_weights.mark_all_stale()
    try:
        with locks.COMPILE, _opened(source, input_spec, feed_list, fetch_list, settings) as opened:
            has_integers = opened.has_integer_weights or bool(
                {precision, weights} & {"int8", "int4"}
            )
            chosen = known_targets.choose(targets, has_integers, fast_math)
            probes = [specs.probe_of(example, opened.program) for example in examples]
            folders.write(opened, path, chosen, probes)
    except Unsupported as error:
        raise errors.ExportError(str(error)) from None
    if complaint := disk_cache.warning():
        errors.warn_once(complaint)


@contextlib.contextmanager
def _opened(
    source: Any,
    input_spec: Sequence[Any] | None,
    feed_list: Sequence[Any] | None,
    fetch_list: Sequence[Any] | None,
    settings: dict[str, Any],
) -> Iterator[Source]:
    """The source, with Paddle and any Layer in the mode for inference meanwhile."""
    if isinstance(source, str | os.PathLike | pir.Program):
        model = load(source, feed_list=feed_list, fetch_list=fetch_list, **settings)
        with eager_inference():
            yield SavedSource(model, specs.for_saved(input_spec or (), model.input_specs))
        return
    if not callable(source):
        kinds = "a path, a static Program, a Layer or a function"
        raise TypeError(f"export needs {kinds}, not {type(source).__name__}")
    if input_spec is None:
        raise TypeError("to export a Layer or a function, give its input_spec")
    if feed_list is not None or fetch_list is not None:
        raise TypeError("feed_list and fetch_list are for a Program")
    function = undecorated(source)
    owner = getattr(function, "__self__", None) or getattr(function, "class_instance", function)
    with eager_inference(), _evaluating(owner), _through_to_static():
        yield FunctionSource(function, input_spec, Options(**settings))


@contextlib.contextmanager
def _through_to_static() -> Iterator[None]:
    """Functions under `paddle.jit.to_static` are traced as the Python code that they wrap."""
    if not (was_plugged_in := patches.is_applied(patches.PatchGroup.TO_STATIC)):
        to_static.plug_in(Options())
    try:
        yield
    finally:
        if not was_plugged_in:
            to_static.unplug()


@contextlib.contextmanager
def _evaluating(owner: object) -> Iterator[None]:
    layers = owner.sublayers(include_self=True) if isinstance(owner, paddle.nn.Layer) else []
    modes = [layer.training for layer in layers]
    try:
        for layer in layers:
            layer.training = False
        yield
    finally:
        for layer, mode in zip(layers, modes):
            layer.training = mode
