"""The report as text: what needs the user's attention first, then the graphs, in brief."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from sotjit.diagnostics import wording
from sotjit.diagnostics.events import FragmentInfo
from sotjit.report import findings
from sotjit.report.findings import Finding, clipped, count, place

_GRAPHS, _FIRST_NODES, _LAST_NODES, _GUARDS, _WIDTH = 8, 12, 4, 16, 100


def render(fragments: Sequence[FragmentInfo]) -> str:
    blocks = [[findings.headline(fragments)]]
    blocks += [list(_finding(finding)) for finding in findings.findings(fragments)]
    graphs = [info for info in fragments if info.graph]
    # A recompile mostly repeats the first graph of its place.
    shown = [pair for pair in enumerate(graphs, 1) if not pair[1].recompile]
    shown = (shown or list(enumerate(graphs, 1))[:1])[:_GRAPHS]
    blocks += [list(_graph(number, info)) for number, info in shown]
    if len(shown) < len(graphs):
        blocks.append([f"The HTML report has {count(len(graphs) - len(shown), 'more graph')}."])
    return "\n\n".join("\n".join(block) for block in blocks)


def _finding(finding: Finding) -> Iterator[str]:
    yield f"{finding.kind.title()} at {place(finding.filename, finding.lineno)}: {finding.text}"
    for line in finding.details:
        yield f"    {line}"
    yield f"  Hint: {finding.hint}"


def _graph(number: int, info: FragmentInfo) -> Iterator[str]:
    assert info.graph
    yield f"Graph {number}, {info.function} from {place(info.filename, info.lineno)}"
    yield f"  {findings.fusion(info)}; {findings.timing(info)}"
    nodes, kernels = info.graph.nodes, info.kernels()
    skipped = len(nodes) - _FIRST_NODES - _LAST_NODES
    shown = [*nodes[:_FIRST_NODES], *nodes[-_LAST_NODES:]] if skipped > 1 else nodes
    texts = [clipped(" ".join(str(node).split()), 70) for node in shown]
    for at, (node, text) in enumerate(zip(shown, texts)):
        if skipped > 1 and at == _FIRST_NODES:
            yield f"    ... {skipped} more"
        runs = f"kernel {kernels[node]}" if node in kernels else "eager"
        where = f"{os.path.basename(node.filename)}:{node.lineno}"
        yield f"    {runs:<10} {text:<{max(map(len, texts))}}  {where}"
    if skipped > 1 and 0 < len(kernels) < len(nodes):
        left = Counter(node.name for node in nodes if node not in kernels).most_common()
        yield from _filled("Left eager:", [f"{name} x{times}" for name, times in left])
    guards = wording.sort_guards(info.guards)
    more = [f"{extra} more"] if (extra := len(guards.notable) - _GUARDS) > 0 else []
    yield from _filled("Guards:", [*guards.notable[:_GUARDS], *more] or ["none on values"])
    yield f"    ({guards.summary()})"


def _filled(title: str, items: list[str]) -> Iterator[str]:
    """The items in as few lines as fit, with none of them split."""
    line = f"  {title} {items[0]}"
    for item in items[1:]:
        if len(line) + len(item) + 3 > _WIDTH:
            yield f"{line};"
            line = f"    {item}"
        else:
            line += f"; {item}"
    yield line
