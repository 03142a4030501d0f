"""Beam search with GPT-2 and T5-small: the time of a token, and that the tokens are eager's."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import paddle

import sotjit
from benchmarks.beams import models
from benchmarks.harness import pages

BEAMS, TOKENS, LENGTHS = 4, 32, (60, 80, 100)


def search(generate: Callable[..., Any], ids: list[int], count: int) -> tuple[list[int], float]:
    """The best beam's tokens, and the seconds taken."""
    start, limits = time.perf_counter(), dict(max_new_tokens=count, min_new_tokens=count)
    best, _ = generate(
        paddle.to_tensor([ids]), decode_strategy="beam_search", num_beams=BEAMS, **limits
    )
    return best[0].tolist(), time.perf_counter() - start


def milliseconds(name: str) -> Iterator[float]:
    """For each engine, the median time of a token after the first. The engines take turns."""
    from tokenizers import Tokenizer

    model, tokenizer = models.load(name), Tokenizer.from_file(models.fetch(name, "tokenizer.json"))
    ids = tokenizer.encode(f"summarize: {topics['objects']}").ids
    engines = [
        model.generate,
        sotjit.symbolic_translate(model, freeze=True).generate,
        sotjit.symbolic_translate(model.generate, freeze=True),
    ]
    for generate in engines[1:]:
        for count in 1, 12, 20, 1:
            search(generate, ids[: 10 + count], count)
    rounds = []
    for length in LENGTHS:
        firsts = [search(generate, ids[:length], 1)[1] for generate in engines]
        tokens, totals = zip(*(search(generate, ids[:length], TOKENS + 1) for generate in engines))
        if any(each != tokens[0] for each in tokens):
            raise SystemExit(f"{name} gave other tokens than eager: {tokens}")
        rounds.append([1e3 * (total - first) / TOKENS for first, total in zip(firsts, totals)])
    return map(statistics.median, zip(*rounds))


@paddle.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.beams", description=__doc__)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    sotjit.set_num_threads(1)  # As eager has.
    rows = [[name, *(f"{x:.1f}" for x in milliseconds(name))] for name in models.REPOSITORIES]
    header = "Model", "Paddle eager (ms)", "The Layer decorated (ms)", "`generate` decorated (ms)"
    print(text := pages.table(header, rows))
    if options.update_docs:
        pages.write_section(pages.DOCS / "language-models.md", "beams", text)


if __name__ == "__main__":
    main()
