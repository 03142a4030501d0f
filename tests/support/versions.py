"""For tests of what Paddle itself does not have in every version."""

import pytest

from sotjit.paddle_compat import versions


def needs_paddle_3_3(feature):
    if versions.IS_3_2:
        pytest.skip(f"Paddle 3.2 has no {feature}")
