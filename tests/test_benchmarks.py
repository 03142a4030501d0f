"""The benchmark command measures, checks and reports."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree


def test_one_command_gives_tables_and_a_chart(tmp_path):
    engines, data, chart = (
        "eager,torch_eager,sotjit",
        tmp_path / "data.json",
        tmp_path / "chart.svg",
    )
    command = [sys.executable, "-m", "benchmarks", "-e", engines, "-w", "tiny_chain", "--rounds=1"]
    command += ["--torch-python", tmp_path / "missing", "--json", data, "--chart", chart]
    run = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "has no torch" in run.stderr
    assert "| Workload | Paddle eager | sotjit |" in run.stdout
    cells = json.loads(data.read_text())["results"]["tiny_chain"]
    assert {engine: set(cell) for engine, cell in cells.items()} == dict.fromkeys(
        ("eager", "sotjit"), {"step", "first_call", "memory"}
    )
    assert "tiny_chain" in ElementTree.parse(chart).getroot().itertext()
