"""The examples in the README and docs of 16660c5 run unchanged.

Each file in examples-16660c5/ holds the Python blocks of the page of that name. Do not edit them.
"""

from pathlib import Path

import pytest
from support.manual import run_examples, script_of

PAGES = sorted(Path(__file__).with_name("examples-16660c5").glob("*.md"))


def test_no_page_is_lost():
    assert len(list(filter(script_of, PAGES))) == 11


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_examples(page, tmp_path)
