"""What each system must do alike."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import paddle
import pytest

import sotjit
from sotjit import disk_cache
from sotjit.backends.native.runtime import threads
from sotjit.host import system
from sotjit.paddle_compat.autograd.engine import has_saved_tensors_hooks


def test_zero_pages_are_zero_again_after_a_reset():
    pages, reset = system.zero_pages(100_000)
    array = np.frombuffer(pages, "uint8")
    assert array.size == 100_000 and not array.any()
    array[:] = 1
    reset()
    assert not array.any()


def test_the_cache_works_in_a_folder_with_spaces_and_a_chinese_name(tmp_path, monkeypatch):
    monkeypatch.setenv("SOTJIT_CACHE_DIR", str(tmp_path / "我的 缓存"))
    disk_cache.store("key", b"code")
    with open(disk_cache.folder() / "key.kernel", "rb"):  # Windows cannot replace or delete it now.
        disk_cache.store("key", b"code")
        assert disk_cache.load("key") == b"code" and disk_cache.entries() == 1
        disk_cache.clear()
    disk_cache.clear()
    assert disk_cache.entries() == 0 and disk_cache.why_ignored() is None


def test_hooks_on_saved_tensors_are_seen():
    with paddle.autograd.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert has_saved_tensors_hooks()
    assert not has_saved_tensors_hooks()


@pytest.mark.parametrize("count", [1, 3])
def test_kernels_call_the_c_library_on_any_thread(count, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", count)
    x = paddle.rand([400, 1000]) * 1e9
    try:
        threads.prepare()
        report = sotjit.explain(sotjit.symbolic_translate(lambda x: x % 7.0, backend="native"), x)
    finally:
        monkeypatch.undo()
        threads.prepare()
    assert "0 eager" in str(report) and paddle.equal_all(report.result, x % 7.0)


def test_run_gives_the_programs_status_and_only_that_program_reports(tmp_path):
    (script := tmp_path / "我的 脚本.py").write_text(
        "import subprocess, sys; subprocess.run([sys.executable, '-c', '']); sys.exit(7)"
    )
    command = [sys.executable, "-m", "sotjit", "run", "--explain", os.fspath(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 7 and done.stderr.count("no report") == 1


def test_ctrl_c_from_another_thread_ends_a_compiled_loop():
    """Windows delivers each Ctrl-C so, on a thread that it starts for that."""
    step, x = sotjit.symbolic_translate(lambda x: (x @ x).tanh()), paddle.rand([300, 300])
    step(x)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(100_000):
                step(x)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)
    assert paddle.allclose(step(x), (x @ x).tanh())
