"""Recording a report changes neither what is compiled nor which cache entries are used."""

import contextlib
import itertools
import shutil
import uuid

import paddle
import pytest
from saved.exporting import normal, save, small

import sotjit
from sotjit import disk_cache

IMAGE = normal(2, 3, 4, 6)


def branchy(x):
    y = paddle.tanh(x) * 2
    return y + 1 if y.sum() > 0 else -y


def call_function(folder):
    compiled = sotjit.symbolic_translate(branchy)
    return [compiled(paddle.ones([rows, 4])).tolist() for rows in (2, 3, 4)]


def train(folder):
    x = paddle.ones([8, 4])
    x.stop_gradient = False
    sotjit.symbolic_translate(branchy)(x).sum().backward()
    return x.grad.tolist()


def call_model(folder):
    model = sotjit.load(folder)
    return [model(image)[0].tolist() for image in (IMAGE, IMAGE, IMAGE[:1])]


@pytest.fixture
def observe(tmp_path, monkeypatch):
    """Runs work on a cold and then a warm disk cache, and gives all that it did."""
    traffic, load, store = [], disk_cache.load, disk_cache.store

    def noting_load(key):
        traffic.append(("miss" if (data := load(key)) is None else "hit", key))
        return data

    def noting_store(key, data):
        traffic.append(("store", key))
        store(key, data)

    monkeypatch.setattr(disk_cache, "load", noting_load)
    monkeypatch.setattr(disk_cache, "store", noting_store)

    def observe(work, cache):
        monkeypatch.setenv("SOTJIT_CACHE_DIR", str(tmp_path / cache))
        numbers, runs = itertools.count(), []  # The keys of backward passes have a random part.
        monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=next(numbers)))
        for _ in range(2):
            sotjit.reset()
            traffic.clear()
            runs.append((work(), sotjit.stats(), traffic.copy()))
        assert {kind for kind, _ in traffic} == {"hit"}
        return runs

    return observe


@pytest.mark.parametrize("work", [call_function, train, call_model])
def test_record_changes_nothing(observe, tmp_path, work):
    folder = small(tmp_path / "model") if work is call_model else None
    observe(lambda: work(folder), "first")  # Some kernels are built only once in a process.
    expected = observe(lambda: work(folder), "plain")
    with sotjit.record() as report:
        assert observe(lambda: work(folder), "recorded") == expected
    assert report.graphs


def test_explain_changes_nothing(observe):
    x = paddle.ones([2, 4])
    expected = observe(lambda: sotjit.symbolic_translate(branchy)(x).tolist(), "plain")
    assert observe(lambda: sotjit.explain(branchy, x).result.tolist(), "explained") == expected


def test_a_model_from_the_disk_is_reported_as_one_that_was_compiled(tmp_path, empty_cache):
    def positives(x):
        return paddle.nonzero(x > 0) * 2

    first = save(positives, tmp_path / "first", [None])
    reports = []
    for folder in (first, shutil.copytree(first, tmp_path / "copy")):
        with sotjit.record() as report:
            sotjit.load(folder)(normal(9))
        reports.append(report)
    cold, warm = reports
    assert [*map(str, warm.graphs)] == [*map(str, cold.graphs)] and len(cold.graphs) == 2
    assert [len(x.kernels()) for x in warm.fragments] == [len(x.kernels()) for x in cold.fragments]
    assert [x.reason for x in warm.breaks] == [x.reason for x in cold.breaks]
    assert all(x.is_from_disk and x.calls == 1 for x in warm.fragments)
    assert "loaded from the disk cache" in str(warm) and "first/" not in warm._repr_html_()


def test_tracing_nests_as_deeply_while_recording():
    def nested(x, depth):
        return sum(nested(x, depth - 1) for _ in [0]) if depth else x + 1

    def counts(context, depth):
        sotjit.reset()
        with context():
            sotjit.symbolic_translate(nested, backend="eager")(paddle.ones([1]), depth)
        return sotjit.stats()

    for depth in (10, 40, 70):
        assert counts(sotjit.record, depth) == counts(contextlib.nullcontext, depth)
