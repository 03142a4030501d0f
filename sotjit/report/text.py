"""The report as text: what needs the user's attention first, then the graphs, in brief."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from sotjit.diagnostics import recompile_reasons
from sotjit.diagnostics.events import FragmentInfo
from sotjit.report import costs, eager_ops, findings, hot_lines, listing, phrases, repeats
from sotjit.report.findings import Finding
from sotjit.report.hot_lines import EagerLine
from sotjit.report.phrases import count, duration, place
from sotjit.report.repeats import Repeat

_RECOMPILES, _GRAPHS, _REPEATS, _INPUTS, _GUARDS = 5, 4, 4, 6, 12  # The most that are shown.
_EAGER_OPS = 8
_FIRST_ROWS, _LAST_ROWS, _WIDTH = 12, 4, 100


def render(
    fragments: Sequence[FragmentInfo], backward: float = 0.0, hot: Sequence[EagerLine] = ()
) -> str:
    blocks = [[findings.headline(fragments, backward)]]
    if largest := costs.largest(fragments, backward):
        rows = (f"  {duration(cost.seconds):>9}  {cost.text}" for cost in largest)
        blocks.append(["Where the time went:", *rows])
    if hot:
        blocks.append([f"{hot_lines.TITLE}:", *(f"  {x.cost:>14}  {x.text}" for x in hot)])
    found = findings.findings(fragments)
    minor = [finding for finding in found if finding.kind == "recompile"][_RECOMPILES:]
    blocks += [list(_finding(finding)) for finding in found if finding not in minor]
    if minor:
        seconds = duration(sum(finding.seconds for finding in minor))
        causes = count(len(minor), "more cause")
        blocks.append([f"The HTML report has {causes} of recompiles, which cost {seconds}."])
    if left := eager_ops.by_cost(fragments):
        blocks.append(list(_eager_ops(left)))
    numbers = findings.graph_numbers(fragments)
    notable = [info for info in numbers if _is_notable(info)] or list(numbers)[:1]
    shown = sorted(notable, key=costs.of_fragment, reverse=True)[:_GRAPHS]
    blocks += [list(_graph(number, info)) for info, number in numbers.items() if info in shown]
    if len(shown) < len(numbers):
        blocks.append([f"The HTML report has {count(len(numbers) - len(shown), 'more graph')}."])
    return "\n\n".join("\n".join(block) for block in blocks)


def _eager_ops(left: Sequence[eager_ops.EagerOps]) -> Iterator[str]:
    yield "What stayed eager, with its time in each run of its graph:"
    yield from (f"  {each.cost:>14}  {each.text}" for each in left[:_EAGER_OPS])
    if rest := left[_EAGER_OPS:]:
        yield f"  The HTML report has {len(rest)} more."


def _is_notable(info: FragmentInfo) -> bool:
    """Whether the text lists a fragment's graph: it is its site's first, or a slow recompile."""
    return not info.recompile or costs.of_fragment(info) >= findings.STALL


def _finding(finding: Finding) -> Iterator[str]:
    yield f"{finding.kind.title()} at {place(finding.filename, finding.lineno)}: {finding.text}"
    yield from (f"    {line}" for line in finding.details)
    for inner in finding.inside:
        yield f"  In {place(inner.filename, inner.lineno)}{findings.inner_remark(finding, inner)}"
        yield from (f"    {line}" for line in inner.details)
    if finding.cost:
        yield f"  {finding.cost}"
    yield f"  Hint: {finding.hint}"


def _graph(number: int, info: FragmentInfo) -> Iterator[str]:
    assert info.graph
    called = f", called at {place(*info.caller)}" if info.caller else ""
    yield f"Graph {number}, {info.function} from {place(info.filename, info.lineno)}{called}"
    yield f"  {phrases.fusion(info)}; {phrases.timing(info)}"
    nodes, kernels = info.graph.nodes, info.kernels()
    parts = repeats.fold(nodes, kernels)
    rows = list(repeats.rows(parts))
    is_cut = len(rows) > _FIRST_ROWS + _LAST_ROWS + 1
    shown = [*rows[:_FIRST_ROWS], *rows[-_LAST_ROWS:]] if is_cut else rows
    lines = listing.lines(shown, kernels, 70)
    if is_cut:
        lines.insert(_FIRST_ROWS, f"... {len(rows) - len(shown)} more lines")
    yield from (f"    {line}" for line in lines)
    if legend := listing.legend(shown, info):
        yield from _filled("Inputs:", _first(legend, _INPUTS))
    if is_cut and (runs := [part for part in parts if isinstance(part, Repeat)]):
        runs.sort(key=lambda run: len(run.nodes), reverse=True)
        yield from _filled("Repeated:", [_repeat(run) for run in runs[:_REPEATS]])
    if is_cut and 0 < len(kernels) < len(nodes):
        left = Counter(node.name for node in nodes if node not in kernels).most_common()
        yield from _filled("Left eager:", [f"{name} x{times}" for name, times in left])
    guards = recompile_reasons.sort_guards(info.guards)
    notable = _first(recompile_reasons.folded(guards.notable), _GUARDS)
    yield from _filled("Guards:", notable or ["none on values"])
    yield f"    ({guards.summary()})"


def _first(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"{len(items) - most} more"]


def _repeat(run: Repeat) -> str:
    return f"{count(run.period, 'op')} from {listing.where(run.nodes[0])}, {run.times} times"


def _filled(title: str, items: list[str]) -> Iterator[str]:
    """Wrap a title and its items into lines, without splitting an item."""
    line = f"  {title} {items[0]}"
    for item in items[1:]:
        if len(line) + len(item) + 3 > _WIDTH:
            yield f"{line};"
            line = f"    {item}"
        else:
            line += f"; {item}"
    yield line
