"""Reads and runs a Markdown page's code. A block that opens with ```python fragment is not run."""

import re
import subprocess
import sys

BLOCK = re.compile(r"^```(\w*)( fragment)?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's examples as one script, each on the lines that it has in the page."""
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python" and not block[2]:
            script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + block[3]
    return script


def blocks_of(page, language):
    return [block[3] for block in BLOCK.finditer(page.read_text("utf-8")) if block[1] == language]


def run_examples(page, folder):
    """Runs the page's examples in a new process, with `folder` as its working directory."""
    script = folder / f"page_{page.stem}.py"
    script.write_text(script_of(page), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
