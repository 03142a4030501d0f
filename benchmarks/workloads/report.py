"""Turns the measurements into Markdown tables and an SVG chart."""

import math
import statistics
from collections.abc import Iterable

from benchmarks.harness import catalog
from benchmarks.harness.measure import Cell
from benchmarks.harness.pages import table

Results = dict[str, dict[str, Cell]]

_COLOURS = {
    "paddle_sot": "#9aa5b1",
    "torch_eager": "#f0b67f",
    "torch_compile": "#d9731a",
    "sotjit": "#1f6fd0",
}


def _number(value: float) -> str:
    """Formats a figure with three significant digits, or as an integer if it has more."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def _steps(row: dict[str, Cell]) -> dict[str, float]:
    return {engine: cell["step"] for engine, cell in row.items() if isinstance(cell, dict)}


def speed_up(row: dict[str, Cell], engine: str, rivals: Iterable[str]) -> float | None:
    """The speed-up of `engine` over the fastest of the `rivals` that ran."""
    steps = _steps(row)
    others = [steps[rival] for rival in rivals if rival in steps]
    return min(others) / steps[engine] if others and engine in steps else None


def one_line(row: dict[str, Cell]) -> str:
    show = lambda cell: cell if isinstance(cell, str) else f"{_number(cell['step'] * 1e3)} ms"
    return ", ".join(f"{engine} {show(cell)}" for engine, cell in row.items())


def _measurements(results: Results, key: str, text: str, factor: float = 1) -> str:
    def show(cell: Cell) -> str:
        if isinstance(cell, str):
            return cell
        return format(cell[key], text) if text else _number(cell[key] * factor)

    engines = [e for e in catalog.ENGINES if any(e in row for row in results.values())]
    rows = ([name, *(show(row.get(e, "")) for e in engines)] for name, row in results.items())
    return table(["Workload", *map(catalog.ENGINES.get, engines)], rows)


def _fixed_memory(minimal: dict[str, Cell]) -> str:
    """A table of each compiler's fixed memory: its peak on a tiny workload, less eager's."""
    peaks = {engine: cell["memory"] for engine, cell in minimal.items() if isinstance(cell, dict)}

    def figures(engine: str) -> list[str]:
        if engine not in peaks:
            return [str(minimal[engine]), ""]
        eager = catalog.eager_of(engine)
        compiles = eager != engine and eager in peaks
        return [f"{peaks[engine]:.0f}", f"{peaks[engine] - peaks[eager]:.0f}" if compiles else ""]

    rows = ([name, *figures(e)] for e, name in catalog.ENGINES.items() if e in minimal)
    return table(["Engine", "Peak with next to no work", "The compiler's fixed share"], rows)


def _summary(results: Results) -> str:
    peers = [e for e in catalog.ENGINES if not catalog.is_ours(e) and e not in catalog.FROZEN]
    comparisons = {
        "Reference workloads, over Paddle eager": (catalog.REFERENCE, "sotjit", ["eager"]),
        "Reference workloads, over torch.compile": (catalog.REFERENCE, "sotjit", ["torch_compile"]),
        "Reference workloads, over the fastest peer of each": (catalog.REFERENCE, "sotjit", peers),
        "Other workloads, over the faster of eager and SOT": (catalog.OTHER, "sotjit", peers),
        "Frozen, over Paddle Inference": (results, "sotjit_frozen", ["paddle_inference"]),
    }
    rows = []
    for title, (names, engine, rivals) in comparisons.items():
        if ratios := [
            r for name in names if (r := speed_up(results.get(name, {}), engine, rivals))
        ]:
            rows.append([title, f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"])
    return table(["Speed-up of sotjit", "Geometric mean", "Worst"], rows)


def _shares(results: Results, flops: dict[str, int], peak: float) -> str:
    rows = []
    for name, count in flops.items():
        if step := _steps(results[name]).get("sotjit"):
            rate = count / step
            rows.append([name, _number(count / 1e9), _number(rate / 1e9), f"{rate / peak:.0%}"])
    return table(["Workload", "GFLOP per step", "GFLOP/s", "Share of peak"], rows)


def markdown(results: Results, minimal: dict[str, Cell], machine: dict, threads: int) -> str:
    peak = machine["peak"] * threads
    sections = [
        f"CPU: {machine['cpu']}. Threads: {threads}. Measured peak: {peak / 1e9:.0f} GFLOP/s.",
        _summary(results),
        "### Step time (ms)",
        _measurements(results, "step", "", 1e3),
        "### First calls, with empty caches (s)",
        _measurements(results, "first_call", ".2f"),
        "### Peak memory of the whole process (MB)",
        _measurements(results, "memory", ".0f"),
        "### The fixed part of that memory (MB)",
        _fixed_memory(minimal),
        "### sotjit's share of the CPU's peak",
        _shares(results, machine["flops"], peak),
    ]
    return "\n\n".join(sections) + "\n"


def chart(results: Results) -> str:
    """An SVG bar chart of each engine's speed-up over Paddle eager, on a logarithmic scale."""
    groups = {
        name: {e: ratio for e in _COLOURS if (ratio := speed_up(row, e, ["eager"]))}
        for name, row in results.items()
    }
    ratios = [1, 2, *(ratio for group in groups.values() for ratio in group.values())]
    low, high = math.floor(math.log2(min(ratios))), math.ceil(math.log2(max(ratios)))
    place = lambda ratio: 140 + 580 * (math.log2(ratio) - low) / (high - low)
    top, bar, origin = 64, 10, place(1)
    bottom = top + sum(bar * (len(group) + 1) for group in groups.values())
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">'
        "Speed-up over Paddle eager (logarithmic; longer is faster)</text>",
    ]
    for index, (engine, colour) in enumerate(_COLOURS.items()):
        x = 140 + 130 * index
        parts.append(f'<rect x="{x}" y="36" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="46">{catalog.ENGINES[engine]}</text>')
    for power in range(low, high + 1):
        x, colour = place(2**power), "#e2e5e9" if power else "#333"
        parts.append(f'<path d="M{x:.1f} {top - 6}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x:.1f}" y="{bottom + 15}" text-anchor="middle">{2**power}x</text>')
    y = top
    for name, group in groups.items():
        middle = y + bar * len(group) // 2 + 4
        parts.append(f'<text x="128" y="{middle}" text-anchor="end">{name}</text>')
        for engine, ratio in group.items():
            left, right = sorted((origin, place(ratio)))
            box = f'x="{left:.1f}" y="{y}" width="{right - left:.1f}" height="{bar - 1}"'
            parts.append(f'<rect {box} fill="{_COLOURS[engine]}"/>')
            parts.append(f'<text x="{right + 4:.1f}" y="{y + 8}" font-size="9">{ratio:.2f}x</text>')
            y += bar
        y += bar
    size = f'width="780" height="{bottom + 26}" viewBox="0 0 780 {bottom + 26}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
