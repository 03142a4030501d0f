import paddle
import pytest

import sotjit


@pytest.fixture(autouse=True)
def fresh_start(empty_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paddle.seed(0)
    sotjit.reset()
