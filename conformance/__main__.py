"""Run each case plain and decorated, and report the differences and what was captured."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping

from benchmarks.harness import arguments
from conformance import table
from conformance.runner import Case, Status, Verdict, judge
from conformance.suites import SUITES, Suite


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m conformance", description=__doc__)
    arguments.add_names(parser, "-s", "--suites", valid=SUITES)
    parser.add_argument(
        "--sources",
        nargs="+",
        help="for one suite, other files of cases, modules of Paddle, or tests of CPython",
    )
    parser.add_argument(
        "--auto", action="store_true", help="force `--auto` on, in place of the decorator"
    )
    parser.add_argument("-k", default="", metavar="TEXT", help="only the cases with it in the name")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every case")
    parser.add_argument(
        "--timeout", type=arguments.positive, default=90, help="seconds for one run of a case"
    )
    parser.add_argument(
        "--update-docs", action="store_true", help="rewrite this Python's rows in docs/limits.md"
    )
    options = parser.parse_args()
    if options.sources and len(options.suites) > 1:
        parser.error("--sources needs one suite")
    if options.update_docs and (options.k or options.sources or options.auto):
        parser.error("--update-docs needs whole suites, so no -k, --sources or --auto")
    return options


def verdicts(
    suite: Suite, cases: Mapping[str, Case], options: argparse.Namespace
) -> Iterator[Verdict]:
    for name, case in cases.items():
        verdict = judge(case, options.timeout, options.auto)
        skipped = verdict.status is Status.INVALID and suite.skips_invalid
        if options.verbose or not (skipped or verdict.status is Status.EQUAL):
            print(f"{verdict.status:7} {name}: {verdict.reason or ' '.join(verdict.counted)}")
        if not skipped:
            yield verdict


def main() -> str | None:
    options = parse_options()
    os.environ["SOTJIT_STRICT"] = "1"  # An internal error must not pass for a fallback.
    rows, failed = [], 0
    for name in options.suites:
        suite = SUITES[name]
        try:
            cases = suite.load(options.sources or suite.sources)
        except (ImportError, OSError) as error:
            return f"The suite {name!r} cannot be loaded: {error}"
        chosen = {key: case for key, case in cases.items() if options.k in key}
        if judged := list(verdicts(suite, chosen, options)):
            title = ", ".join(options.sources) if options.sources else suite.title
            rows.append(table.row(title, judged))
            failed += sum(verdict.status is not Status.EQUAL for verdict in judged)
    if not rows:
        return "No case matches and runs in eager."
    print(table.markdown(rows))
    if options.update_docs:
        table.update(table.PAGE, rows)
    return f"Cases that failed: {failed}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
