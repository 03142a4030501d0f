import pytest
from saved.exporting import small

import sotjit
from sotjit.backends.native.target import Target


@pytest.fixture(scope="package", autouse=True)
def _exportable():
    if not Target.host().has("avx2"):
        pytest.skip("exports are for x86-64 with AVX2")


@pytest.fixture(scope="package")
def saved(tmp_path_factory):
    """A small image model with open sizes, whose sides must be even."""
    return small(tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="package")
def folder(saved, tmp_path_factory):
    """Its export for the default targets."""
    sotjit.export(
        saved, path := tmp_path_factory.mktemp("exported") / "net", examples=[[(1, 3, 64, 64)]]
    )
    return path
