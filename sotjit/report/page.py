"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import importlib.resources
import linecache
import os
from collections.abc import Iterator, Sequence
from html import escape

from sotjit.diagnostics import recompile_reasons
from sotjit.diagnostics.events import FragmentInfo
from sotjit.directives.user_code import package_of
from sotjit.graph.ir import Node
from sotjit.report import costs, drawing, eager_ops, findings, hot_lines, listing, phrases, repeats
from sotjit.report.costs import TimeSpent
from sotjit.report.findings import Finding
from sotjit.report.hot_lines import EagerLine
from sotjit.report.phrases import count, duration, place
from sotjit.report.repeats import Repeat

_CONTEXT = 2  # Lines of source shown around those that matter.
_NOTES = 3  # Under one line.
_OPEN_GRAPHS = 3
_GRAPH_BYTES = 600_000  # For the drawings, ops and guards of all graphs.
_OPEN_FINDINGS = 8
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(
    fragments: Sequence[FragmentInfo],
    backward: float = 0.0,
    hot: Sequence[EagerLine] = (),
    head: str = "",
) -> str:
    found = findings.findings(fragments)
    marked = [each for finding in found for each in (finding, *finding.inside)]
    traced = {name for info in fragments for name, _ in info.lines}
    files = sorted({*filter(linecache.getlines, traced), *(each.filename for each in marked)})
    graphs = findings.graph_numbers(fragments)
    style = importlib.resources.files("sotjit.report").joinpath("page.css").read_text("utf-8")
    sections = {
        "Where the time went": _costs(costs.largest(fragments, backward), graphs),
        hot_lines.TITLE: _eager_code(hot, "In eager, as estimated"),
        "Breaks and recompiles": _findings(found, files),
        "What stayed eager": _eager_code(eager_ops.by_cost(fragments), "In each run of its graph"),
        "Source": _sources(files, fragments, marked),
        "Fragments": [_table(fragments, graphs)] if fragments else [],
        "Graphs": _graphs(graphs),
    }
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">{head}',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>sotjit report</title><style>{style}</style></head><body>",
            f"<h1>sotjit report</h1><p>{findings.headline(fragments, backward)}</p>",
            *(f"<h2>{title}</h2>{''.join(parts)}" for title, parts in sections.items() if parts),
            "</body></html>\n",
        ]
    )


def embedded(fragments: Sequence[FragmentInfo], backward: float, hot: Sequence[EagerLine]) -> str:
    """The report's page inside an iframe, so that it and a notebook do not style each other."""
    # Without this base, a link within the page would load the notebook into the frame.
    page = escape(render(fragments, backward, hot, '<base href="about:srcdoc">'))
    return f'<iframe sandbox style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>'


def _costs(largest: list[TimeSpent], graphs: dict[FragmentInfo, int]) -> list[str]:
    total, rows = sum(cost.seconds for cost in largest), []
    for seconds, text, info in largest:
        text = f'<a href="#g{graphs[info]}">{escape(text)}</a>' if info in graphs else escape(text)
        bar = f'<span><b style="width:{seconds / total:.0%}"></b></span>'
        rows.append(f'<div class="cost"><i>{duration(seconds)}</i>{bar}<div>{text}</div></div>')
    return rows


def _eager_code(left: Sequence[eager_ops.EagerOps | EagerLine], cost: str) -> list[str]:
    rows = "".join(f"<tr><td>{x.cost}</td><td>{escape(x.text)}</td></tr>" for x in left)
    titles = f"<tr><th>{cost}</th><th>What, and why</th></tr>"
    return [f'<div class="scrolls"><table>{titles}{rows}</table></div>'] if left else []


def _findings(found: list[Finding], files: list[str]) -> list[str]:
    blocks = [_finding(finding, files) for finding in found]
    shown, rest = blocks[:_OPEN_FINDINGS], blocks[_OPEN_FINDINGS:]
    if len(rest) < 2:
        return blocks
    return [*shown, f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>"]


def _finding(finding: Finding, files: list[str]) -> str:
    def link(to: Finding) -> str:
        anchor = f"f{files.index(to.filename)}-{to.lineno}"
        return f'<a href="#{anchor}">{escape(place(to.filename, to.lineno))}</a>'

    inside = "".join(
        f'<div class="inner">In {link(inner)}{escape(findings.inner_remark(finding, inner))}'
        f"{_pre(inner.details)}</div>"
        for inner in finding.inside
    )
    return (
        f'<div class="finding {finding.kind}"><b>{finding.kind.title()}</b> at {link(finding)}: '
        f"{escape(finding.text)}{_pre(finding.details)}{inside}"
        f"<b>{finding.cost}</b> Hint: {escape(finding.hint)}</div>"
    )


def _pre(lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    return f"<pre>{escape(text, quote=False)}</pre>"


def _sources(
    files: list[str], fragments: Sequence[FragmentInfo], found: list[Finding]
) -> list[str]:
    """The annotated source files as HTML: the user's own, and then one folded group per package."""
    by_package: dict[str | None, list[str]] = {None: []}
    for name in files:
        by_package.setdefault(package_of(name), []).append(_source(name, files, fragments, found))
    return by_package.pop(None) + [
        f"<details><summary>{escape(str(package))}, {count(len(parts), 'file')}</summary>"
        f"{''.join(parts)}</details>"
        for package, parts in by_package.items()
    ]


def _source(
    name: str, files: list[str], fragments: Sequence[FragmentInfo], found: list[Finding]
) -> str:
    text = linecache.getlines(name)
    is_open = not package_of(name)
    title = f"<details{' open' * is_open}><summary>{escape(phrases.short_path(name))}</summary>"
    if not text:
        return f"{title}<p>The source is not available.</p></details>"
    captured = {line for info in fragments for file, line in info.lines if file == name}
    notes: dict[int, list[Finding]] = {}
    for finding in found:
        if finding.filename == name:
            notes.setdefault(finding.lineno, []).append(finding)
    near = {line + step for line in (*captured, *notes) for step in range(-_CONTEXT, _CONTEXT + 1)}
    rows, last = [], 0
    for number in sorted(near.intersection(range(1, len(text) + 1))):
        if last and number > last + 1:
            rows.append('<div class="gap">&#8943;</div>')
        last, here = number, notes.get(number, [])
        style = here[0].kind if here else "captured" if number in captured else "plain"
        rows.append(
            f'<div class="line {style}" id="f{files.index(name)}-{number}"><i>{number}</i>'
            f"{escape(text[number - 1].rstrip())}</div>"
        )
        rows += [
            f'<div class="note {n.kind}">{n.kind}: {escape(n.text)}</div>' for n in here[:_NOTES]
        ]
        if here[_NOTES:]:
            rows.append(f'<div class="note">and {len(here) - _NOTES} more</div>')
    keys = "".join(f'<span class="{k}">{k}</span>' for k in ("captured", "break", "recompile"))
    listed = f'<div class="source"><div>{"".join(rows)}</div></div>'
    return f'{title}<p class="keys">{keys}</p>{listed}</details>'


def _table(fragments: Sequence[FragmentInfo], graphs: dict[FragmentInfo, int]) -> str:
    titles = "Starts at", "Graph", "Ends with", "Compiling", "Calls", "First call", "Later calls"
    rows = (
        "".join(f"<td>{cell}</td>" for cell in _cells(info, graphs.get(info))) for info in fragments
    )
    return (
        f'<div class="scrolls"><table><tr>{"".join(f"<th>{title}</th>" for title in titles)}</tr>'
        f"{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"
    )


def _cells(info: FragmentInfo, number: int | None) -> Iterator[str]:
    again = f"<br><small>{escape(info.recompile.cause)}</small>" if info.recompile else ""
    yield escape(info.name) + again
    yield f'<a href="#g{number}">{number}</a>: {phrases.fusion(info)}' if number else "none"
    stop, kind = info.broke or info.fell_back, "break" if info.broke else "fallback"
    yield escape(f"{kind} at {os.path.basename(stop.filename)}:{stop.lineno}") if stop else "return"
    yield duration(info.seconds)
    yield str(info.calls)
    yield duration(info.first_seconds) if info.calls else ""
    yield phrases.later_call(info) if info.calls > 1 else ""


def _graphs(numbers: dict[FragmentInfo, int]) -> list[str]:
    """The HTML for each graph, within a size limit that favours text and the costliest graphs."""
    ranked = sorted(numbers, key=costs.of_fragment, reverse=True)
    room, views = _GRAPH_BYTES, {info: list[str]() for info in ranked}
    folded = {info: repeats.fold(info.graph.nodes, info.kernels()) for info in ranked if info.graph}
    for view, what in ((_listing, "ops"), (_guards, "guards"), (_drawing, "drawing")):
        for info, parts in folded.items():
            if (size := len((made := view(info, parts)).encode(errors="replace"))) <= room:
                room -= size
            else:
                made = f"<p><small>To keep the page small, it leaves out the {what}.</small></p>"
            views[info].append(made)
    blocks = []
    for info, number in numbers.items():
        ops, guards, drawn = views[info]
        blocks.append(
            f"<details{' open' * (info in ranked[:_OPEN_GRAPHS])}><summary><b>Graph {number}</b>, "
            f"{escape(info.name)}: {phrases.fusion(info)}</summary>"
            f'<div id="g{number}">{drawn}{ops}{guards}</div></details>'
        )
    return blocks


def _drawing(info: FragmentInfo, parts: Sequence[Node | Repeat]) -> str:
    return f'<div class="scrolls drawing">{drawing.draw(info, parts)}</div>'


def _listing(info: FragmentInfo, parts: Sequence[Node | Repeat]) -> str:
    rows = list(repeats.rows(parts))
    lines = [*listing.lines(rows, info.kernels(), 90), "", *listing.legend(rows, info)]
    return f"<details><summary>As text</summary>{_pre(lines)}</details>"


def _guards(info: FragmentInfo, _: object) -> str:
    guards = recompile_reasons.sort_guards(info.guards)
    return (
        f"<details><summary>{count(len(guards.notable), 'guard')} on your values</summary>"
        f"{_pre(recompile_reasons.folded(guards.notable))}<p>({guards.summary()})</p></details>"
    )
