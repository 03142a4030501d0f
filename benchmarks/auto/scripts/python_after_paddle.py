"""Makes a few tensors, and then does the work of pure_python.py."""

import runpy
from pathlib import Path

import paddle

weights = paddle.ones([4, 4])
print((weights @ paddle.arange(4, dtype="float32")).sum().item())
runpy.run_path(str(Path(__file__).with_name("pure_python.py")), run_name="__main__")
