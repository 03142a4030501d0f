"""Embed sentences with all-MiniLM-L6-v2, one at a time, in each format of weights."""

import argparse
import time
from pydoc_data.topics import topics

import paddle

import sotjit
from benchmarks.harness import pages
from benchmarks.training.paddle_steps import MINILM, MiniLM

FORMATS = (None, "fp16", "bf16", "int8", "int4")


def sentences() -> list[paddle.Tensor]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    texts = topics["types"].split(". ")[:100]
    return [paddle.to_tensor([each.ids]) for each in tokenizer.encode_batch(texts)]


def engines() -> dict[str, paddle.nn.Layer]:
    from huggingface_hub import hf_hub_download

    model = MiniLM(1)
    model.load(hf_hub_download(MINILM, "model.safetensors"))
    model.head = paddle.nn.Identity()
    return {"Paddle eager": model.eval()} | {
        f"sotjit, {each or 'fp32'}": sotjit.symbolic_translate(model, freeze=True, weights=each)
        for each in FORMATS
    }


@paddle.no_grad()
def table() -> str:
    """Times the engines in turn, after five sentences of warm-up, and returns the table."""
    models, inputs = engines(), sentences()
    seconds, vectors = {name: [] for name in models}, {name: [] for name in models}
    for ids in inputs:
        for name, model in models.items():
            start = time.perf_counter()
            vectors[name].append(model(ids))
            seconds[name].append(time.perf_counter() - start)
    rows, want = [], paddle.concat(vectors["Paddle eager"])
    for name, times in seconds.items():
        cosines = paddle.nn.functional.cosine_similarity(paddle.concat(vectors[name]), want)
        rows.append([name, f"{1e3 * sum(times[5:]) / len(times[5:]):.1f}", f"{cosines.min():.4f}"])
    return pages.table(["Engine", "A sentence (ms)", "Least cosine with eager's vector"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table in docs/")
    options = parser.parse_args()
    sotjit.set_num_threads(1)  # As eager has.
    print(text := table())
    if options.update_docs:
        pages.write_section(pages.DOCS / "language-models.md", "embeddings", text)


if __name__ == "__main__":
    main()
