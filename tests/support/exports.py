"""Exports models, and opens the results."""

import importlib.util
import itertools
import sys

import pytest

import sotjit
from sotjit.backends.native.target import Target

needs_avx512 = pytest.mark.skipif(not Target.host().has("avx512vl"), reason="it runs AVX-512 code")
_numbers = itertools.count()


def package_in(folder):
    name = f"exported{next(_numbers)}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def exported(source, parent, input_spec=None, targets=("avx2",), **options):
    """The `Model` of a new export in `parent`."""
    folder = parent / f"export{next(_numbers)}" / "net"
    sotjit.export(source, folder, input_spec, targets, **options)
    return package_in(folder).Model(threads=1)
