"""Time PaddleOCR and RapidOCR on rendered pages, on plain Paddle and under `sotjit run`."""

import argparse
import statistics

from benchmarks.harness import arguments, pages
from benchmarks.ocr_packages.reading import read

PACKAGES = {"paddleocr": "PaddleOCR", "rapidocr": "RapidOCR"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ocr_packages", description=__doc__)
    arguments.add_names(parser, "-p", "--packages", valid=PACKAGES)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    header = ["Package", "Same text", "First page on Paddle (s)", "On sotjit"]
    header += ["Later pages on Paddle (s)", "On sotjit", "Speed-up, later pages", "All five pages"]
    rows = []
    for package in options.packages:
        both = plain, ours = [read(package, on_sotjit) for on_sotjit in (False, True)]
        later = [statistics.mean(each.seconds[1:]) for each in both]
        times = [*(each.seconds[0] for each in both), *later]
        ratios = later[0] / later[1], sum(plain.seconds) / sum(ours.seconds)
        same = "yes" if plain.lines == ours.lines else "NO"
        rows.append(
            [PACKAGES[package], same, *(f"{x:.2f}" for x in times), *(f"{x:.1f}x" for x in ratios)]
        )
    print(table := pages.table(header, rows, labels=2))
    if options.update_docs:
        pages.write_section(pages.DOCS / "saved-models.md", "packages", table)


if __name__ == "__main__":
    main()
