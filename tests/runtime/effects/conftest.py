import dataclasses
import threading

import pytest

import sotjit
from sotjit.runtime import translate


@pytest.fixture(autouse=True)
def _no_fragments():
    """The cases of one test share its code."""
    sotjit.reset()


@pytest.fixture
def meanwhile(monkeypatch):
    """A list of actions. Each graph that runs takes the first, and calls it before it returns."""
    actions, compile_graph = [], translate.compile_graph

    def compile_with_action(graph, options):
        compiled = compile_graph(graph, options)

        def run(*arguments):
            results = compiled.run(*arguments)
            if actions:
                actions.pop(0)()
            return results

        return dataclasses.replace(compiled, run=run)

    monkeypatch.setattr(translate, "compile_graph", compile_with_action)
    return actions


@pytest.fixture
def start_thread():
    """Starts a thread that idles until the test ends."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    yield thread.start
    done.set()
    if thread.ident:
        thread.join()
