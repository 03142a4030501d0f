"""Block sizes follow from the caches, and a program is reused only with the same block sizes."""

import logging

import paddle
import pytest
from support.systems import needs_linux

import sotjit
from sotjit.backends.native.target import Target
from sotjit.backends.native.tuning import Tuning
from sotjit.host import system

KB = 1024


@pytest.mark.parametrize(
    ("l1", "l2", "kc", "b_block"),
    [
        (None, None, 512, 256),
        (32, 512, 512, 256),
        (48, 1024, 512, 256),
        (48, 1280, 512, 256),
        (32, 256, 512, 128),
        (64, 2048, 1024, 512),
        (1, 2**30, 256, 1024),
    ],
)
def test_blocks_follow_the_caches(l1, l2, kc, b_block):
    tuning = Tuning.for_caches(l1 and l1 * KB, l2 and l2 * KB)
    assert (tuning.kc, tuning.b_block_bytes) == (kc, b_block * KB)


def test_the_data_caches_are_read_from_the_system(tmp_path, monkeypatch):
    caches = [("1", "Instruction", "64K"), ("1", "Data", "16K"), ("2", "Unified", "")]
    for number, cache in enumerate(caches):
        (folder := tmp_path / f"cpu0/cache/index{number}").mkdir(parents=True)
        for name, text in zip(("level", "type", "size"), cache):
            (folder / name).write_text(text + "\n")
    needs_linux("/sys")
    monkeypatch.setattr("sotjit.host.linux._CPUS", tmp_path)
    monkeypatch.setattr(system, "data_cache_bytes", system.data_cache_bytes.__wrapped__)
    assert [system.data_cache_bytes(level) for level in (1, 2, 3)] == [16 * KB, None, None]
    by_caches = Target.host().tuning._replace(has_fast_prefetcher=False, can_bypass_caches=False)
    assert by_caches == Tuning.for_caches(16 * KB)


def test_a_program_for_other_caches_is_not_loaded(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sotjit.kernels")
    x, loaded = paddle.ones([7, 13]), []
    for size in (16 * KB, 16 * KB, 64 * KB):
        monkeypatch.setattr(system, "data_cache_bytes", lambda level, size=size: size)
        sotjit.reset()
        caplog.clear()
        sotjit.symbolic_translate(lambda x: (x * 0.37).tanh())(x)
        loaded.append("loaded a segment" in caplog.text)
    assert loaded == [False, True, False]
