"""Cases made from the docstrings of the installed Paddle: the first example of each API.

An example becomes a function that takes its input tensors and returns all tensors that it names.
"""

import ast
import doctest
import importlib
import random
import re
from collections.abc import Iterable

import numpy as np
import paddle

from conformance.runner import Case, Decorator

MODULES = ("paddle", "paddle.nn.functional")
# These need a device, a file, a process group or static mode, or read uninitialised memory.
_UNSUITABLE = re.compile(
    r"REQUIRES|static|distributed|download|datasets|vision|hub|\.save|\.load|open\(|empty|"
    r"cuda|gpu|xpu|set_device|DataLoader|signal_handler|jit\.|rng_state|resize_|set_\(",
    re.IGNORECASE,
)
_INPUT = re.compile(
    r"(\w+) = paddle\.(to_tensor|rand|randn|randint|uniform|ones|zeros|full|arange)\("
)


def _first_example(api: object) -> list[ast.stmt]:
    blocks = (getattr(api, "__doc__", None) or "").split(".. code-block::")
    if len(blocks) < 2 or _UNSUITABLE.search(blocks[1]):
        return []
    lines = doctest.DocTestParser().get_examples(blocks[1])
    return ast.parse("".join(line.source for line in lines)).body


def _is_call_of(name: str, statement: ast.stmt) -> bool:
    return ast.unparse(statement).startswith(f"{name}(")


def _make_case(api_name: str, statements: list[ast.stmt]) -> Case | None:
    setup, body = [], []
    for statement in statements:
        imports = isinstance(statement, ast.Import | ast.ImportFrom)
        if imports or _is_call_of("paddle.seed", statement):
            setup.append(statement)
        elif not _is_call_of("print", statement):
            body.append(statement)
    targets = [target for each in body if isinstance(each, ast.Assign) for target in each.targets]
    names = {node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name)}
    if not names:
        return None
    inputs: dict[str, None] = {}
    while len(body) > 1 and (found := _INPUT.match(ast.unparse(body[0]))) and found[2] != api_name:
        inputs[found[1]] = None
        setup.append(body.pop(0))
    header = f"def example({', '.join(inputs)}): return [{', '.join(sorted(names))}]"
    function = ast.parse(header).body[0]
    function.body[:0] = body
    code = compile(ast.unparse(ast.Module([*setup, function], [])), f"<{api_name}>", "exec")

    def case(jit: Decorator) -> object:
        for seed in (paddle.seed, np.random.seed, random.seed):
            seed(0)
        namespace = {"paddle": paddle, "__name__": "example"}
        exec(code, namespace)
        example, args = jit(namespace["example"]), [namespace[name] for name in inputs]
        return [[x for x in example(*args) if isinstance(x, paddle.Tensor)] for _ in range(2)]

    return case


def cases(modules: Iterable[str]) -> dict[str, Case]:
    found = {}
    for module in map(importlib.import_module, modules):
        for api_name in sorted(set(getattr(module, "__all__", ()))):
            try:
                case = _make_case(api_name, _first_example(getattr(module, api_name)))
            except (SyntaxError, ValueError):  # The example is malformed.
                continue
            if case:
                found[f"{module.__name__}.{api_name}"] = case
    return found
