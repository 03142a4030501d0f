"""`sotjit bench`."""

import numpy as np
import pytest
from saved.exporting import small

from sotjit import cli
from sotjit.saved import bench


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(small(tmp_path_factory.mktemp("模型 one")))


@pytest.mark.parametrize("shape", ["2,3,8,12", "image=2,3,8,12"])
def test_it_checks_times_and_profiles(folder, shape, capsys):
    assert cli.main(["bench", folder, "--shape", shape]) == 0
    text = capsys.readouterr().out
    assert "input image: float32[2, 3, 8, 12]" in text and text.count(", within ") == 2
    assert "ms  Paddle Inference" in text and "ms  sotjit" in text
    assert "conv 3x3, 8 to 8 channels, stride 2x2" in text


@pytest.mark.parametrize("fault", [lambda x: x * 1.01, lambda x: x * np.nan, lambda x: x[:1]])
def test_a_wrong_result_fails(folder, fault, monkeypatch, capsys):
    monkeypatch.setattr(bench.model, "as_array", lambda tensor: fault(tensor.numpy()))
    assert cli.main(["bench", folder, "--shape", "2,3,8,12"]) == 1
    assert "DIFFERS" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs a --shape"),
        (["--shape", "1,4,8,8"], "the input 'image'"),
        (["--shape", "x=1,3,8,8"], "inputs are 'image'"),
        (["--shape", "1,3,7,7"], "cannot run on image of shape [1, 3, 7, 7]"),
    ],
)
def test_a_wrong_shape_is_named(folder, arguments, words, capsys):
    assert cli.main(["bench", folder, *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_missing_model_is_named(capsys):
    assert cli.main(["bench", "absent"]) == 2
    assert "No saved model" in capsys.readouterr().err
