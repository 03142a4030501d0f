"""Rewrites the lists of ops in docs/ops.md: `python -m ops.page`, from `tests/`."""

import collections
import re
from pathlib import Path

from sotjit.graph.ops import OPS
from sotjit.graph.ops.suppression import TWINS
from sotjit.prims.lowerings.registry import COMPLEX_RULES, LIFTS, RULES

PATH = Path(__file__).parents[2] / "docs" / "ops.md"


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def why_eager(schema):
    if schema.random:
        return "It draws from Paddle's generator."
    if schema.sized_by_data:
        return "The size of its result depends on data."
    if schema.view or schema.writes:
        return "It only changes how a tensor is seen."
    return "It has [no kernel](#ops-with-no-kernel)."


def table(header, groups):
    rows = (f"| {key} | {listed(names)} |" for key, names in sorted(groups.items()))
    return "\n".join([f"| {header} | Ops |", "| --- | --- |", *rows])


def sections():
    native, eager = collections.defaultdict(list), collections.defaultdict(list)
    for name, schema in OPS.items():
        pure = name.removesuffix("_")
        pure = TWINS[pure].function.__name__ if pure in TWINS else pure
        if rule := RULES.get(pure) or COMPLEX_RULES.get(pure):
            family = rule.function.__module__.rpartition(".")[2]
            native[family.replace("_", " ").capitalize()].append(name)
        else:
            eager[why_eager(schema)].append(name)
    count = sum(map(len, native.values()))
    return {
        "native": f"{count} of the {len(OPS)} ops with a schema are native.\n\n"
        + table("Family", native),
        "complex": listed(OPS.keys() & {*COMPLEX_RULES, *LIFTS}),
        "eager": table("Reason", eager),
    }


def updated():
    text = PATH.read_text()
    for name, content in sections().items():
        pattern = f"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)"
        text = re.sub(pattern, f"{content}\n", text, flags=re.DOTALL)
    return text


if __name__ == "__main__":
    PATH.write_text(updated())
