"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import importlib.resources
import linecache
from collections.abc import Iterator, Sequence
from html import escape

from sotjit.diagnostics import wording
from sotjit.diagnostics.events import FragmentInfo
from sotjit.report import drawing, findings
from sotjit.report.findings import Finding, count, duration, place

_CONTEXT = 2  # Lines of source shown around those that matter.
_OPEN_GRAPHS = 3
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(fragments: Sequence[FragmentInfo], head: str = "") -> str:
    found = findings.findings(fragments)
    files = sorted(
        {*(name for info in fragments for name, _ in info.lines), *(f.filename for f in found)}
    )
    graphs = {info: n for n, info in enumerate((info for info in fragments if info.graph), 1)}
    style = importlib.resources.files("sotjit.report").joinpath("page.css").read_text("utf-8")
    sections = {
        "Breaks and recompiles": [_finding(finding, files) for finding in found],
        "Source": [_source(name, files, fragments, found) for name in files],
        "Fragments": [_table(fragments, graphs)] if fragments else [],
        "Graphs": [_graph(info, number) for info, number in graphs.items()],
    }
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">{head}',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>sotjit report</title><style>{style}</style></head><body>",
            f"<h1>sotjit report</h1><p>{findings.headline(fragments)}</p>",
            *(f"<h2>{title}</h2>{''.join(parts)}" for title, parts in sections.items() if parts),
            "</body></html>\n",
        ]
    )


def embedded(fragments: Sequence[FragmentInfo]) -> str:
    """For a notebook: in a frame, so that neither page styles the other."""
    # Without this base, a link within the page would load the notebook into the frame.
    page = escape(render(fragments, '<base href="about:srcdoc">'))
    return f'<iframe sandbox style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>'


def _finding(finding: Finding, files: list[str]) -> str:
    anchor = f"f{files.index(finding.filename)}-{finding.lineno}"
    lines = "\n".join(finding.details)
    return (
        f'<div class="finding {finding.kind}"><b>{finding.kind.title()}</b> at '
        f'<a href="#{anchor}">{escape(place(finding.filename, finding.lineno))}</a>: '
        f"{escape(finding.text)}<pre>{escape(lines)}</pre>Hint: {escape(finding.hint)}</div>"
    )


def _source(
    name: str, files: list[str], fragments: Sequence[FragmentInfo], found: list[Finding]
) -> str:
    text = linecache.getlines(name)
    title = f"<h3>{escape(findings.short_path(name))}</h3>"
    if not text:
        return f"{title}<p>The source is not available.</p>"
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
        rows += [f'<div class="note {n.kind}">{n.kind}: {escape(n.text)}</div>' for n in here]
    keys = "".join(f'<span class="{k}">{k}</span>' for k in ("captured", "break", "recompile"))
    return f'{title}<p class="keys">{keys}</p><div class="source"><div>{"".join(rows)}</div></div>'


def _table(fragments: Sequence[FragmentInfo], graphs: dict[FragmentInfo, int]) -> str:
    titles = "Starts at", "Graph", "Ends with", "Compile time", "Calls", "Time per call"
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
    yield f'<a href="#g{number}">{number}</a>: {findings.fusion(info)}' if number else "none"
    stop, kind = info.broke or info.fell_back, "break" if info.broke else "fallback"
    yield f"{kind} at line {stop.lineno}" if stop else "return"
    yield duration(info.seconds)
    yield str(info.calls)
    yield duration(info.run_seconds / info.calls) if info.calls else ""


def _graph(info: FragmentInfo, number: int) -> str:
    assert info.graph
    guards = wording.sort_guards(info.guards)
    notable = escape("\n".join(guards.notable))
    return (
        f'<details id="g{number}"{" open" if number <= _OPEN_GRAPHS else ""}>'
        f"<summary><b>Graph {number}</b>, {escape(info.name)}: {findings.fusion(info)}</summary>"
        f'<div class="scrolls drawing">{drawing.draw(info.graph, info.kernels())}</div>'
        f"<details><summary>As text</summary><pre>{escape(str(info.graph))}</pre></details>"
        f"<details><summary>{count(len(guards.notable), 'guard')} on your values</summary>"
        f"<pre>{notable}</pre><p>({guards.summary()})</p></details></details>"
    )
