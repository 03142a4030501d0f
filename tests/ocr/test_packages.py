"""The real OCR packages under `sotjit run`. Run with `tox -e ocr`; skipped without them."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("paddleocr") is None, reason="the OCR packages are not installed"
)


@pytest.mark.parametrize(("package", "models"), [("paddleocr", 2), ("rapidocr", 3)])
def test_a_package_reads_the_same_text_as_on_paddle(package, models):
    from benchmarks.ocr_packages import read_pages, reading

    plain, ours = reading.read(package, False), reading.read(package, True, "--explain")
    assert ours.lines == plain.lines
    assert all(len(lines) >= 6 for lines in ours.lines)
    text = " ".join(line for lines in ours.lines for line in lines)
    assert all(word in text for word in read_pages.WORDS.split())
    assert f"{models} graphs, 0 breaks" in ours.output
