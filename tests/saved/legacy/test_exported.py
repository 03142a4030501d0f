"""Models that Paddle 2.6 saved (see `export.py`), against the installed Paddle's predictor."""

from pathlib import Path

import numpy as np
import pytest
from saved.exporting import normal
from saved.legacy.trial import assert_compiled

FOLDER = Path(__file__).with_name("exported")
IMAGES = [{"image": normal(2, 3, 8, 8)}, {"image": normal(3, 3, 12, 12)}]
CALLS = {
    "classifier": IMAGES,
    "segmenter": IMAGES,
    "recogniser": IMAGES,
    "encoder": [{"ids": np.array([[3, 8, 1], [2, 0, 0]])}, {"ids": np.arange(1, 9).reshape(2, 4)}],
    "detector": IMAGES,
    "decoder": [{"state": normal(n, 4), "limit": np.array([2 * n])} for n in (2, 3)],
    "arithmetic": [{"state": normal(n, 4)} for n in (2, 3)],
}
WHOLE = "classifier", "segmenter", "recogniser", "encoder"


@pytest.mark.parametrize("name", CALLS)
def test_it_is_compiled_and_right(name, empty_cache):
    weights = FOLDER / f"{name}.pdiparams"
    paths = FOLDER / f"{name}.pdmodel", weights if weights.exists() else ""
    stats = assert_compiled(paths, CALLS[name])
    assert stats.native_ops > 5
    if name in WHOLE:
        assert (stats.translations, stats.breaks) == (1, 0)
    assert assert_compiled(paths, CALLS[name][:1]).translations == 0  # The disk cache has it.
