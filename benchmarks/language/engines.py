"""SmolLM2-135M under paddleformers' own `generate`, and the same weights under llama.cpp."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGUF_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
TOP_K, TOP_P, CONTEXT = 50, 0.9, 1280


def fetch(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MODEL, name))


def english() -> list[int]:
    """The tokens of a page of Python's help."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(fetch("tokenizer.json"))).encode(topics["objects"]).ids


def settings() -> dict:
    return json.loads(fetch("config.json").read_text())


def published_weights() -> dict[str, np.ndarray]:
    import ml_dtypes  # noqa: F401  (It gives NumPy bfloat16.)
    from safetensors.numpy import load_file

    return load_file(fetch("model.safetensors"))


class Streamer:
    """A streamer for paddleformers' `generate`, which passes it each new token."""

    def __init__(self, on_token: Callable[[], None]) -> None:
        self.put, self.end = lambda token: on_token(), lambda: None


class OnPaddle:
    """The model on Paddle: eager, or compiled by sotjit if a weight format is given."""

    def __init__(self, weights: str | None = None) -> None:
        import paddle
        from paddleformers.transformers.llama import LlamaConfig, LlamaForCausalLM

        self.paddle, self.weights, self.classes = paddle, weights, (LlamaConfig, LlamaForCausalLM)
        if weights:
            import sotjit

            self.sotjit = sotjit
        paddle.set_grad_enabled(False)

    def load(self) -> None:
        config, model = self.classes
        given = settings() | {"torch_dtype": "float32", "head_dim": 64, "fuse_rms_norm": False}
        self.model, published = model(config(**given)).eval(), published_weights()
        published["lm_head.weight"] = published["model.embed_tokens.weight"]
        for name, weight in self.model.state_dict().items():
            array = published[name].T if "_proj" in name else published[name]
            weight.set_value(array.astype("float32", order="C"))
        self.forward, self.loop = map(self._compiled, (self.model, self.model.generate))

    def _compiled(self, target: Callable) -> Callable:
        if not self.weights:
            return target
        weights = None if self.weights == "fp32" else self.weights
        return self.sotjit.symbolic_translate(target, freeze=True, weights=weights)

    def drop_originals(self) -> None:
        if self.weights:
            self.sotjit.drop_originals(self.model)

    def generate(self, prompts: list, count: int, samples: bool, on_token: Callable) -> list:
        self.paddle.seed(count)
        how = {"decode_strategy": "sampling", "top_k": TOP_K, "top_p": TOP_P}
        tokens, _ = self.loop(
            self.paddle.to_tensor(prompts),
            min_new_tokens=count,
            max_new_tokens=count,
            streamer=Streamer(on_token),
            **(how if samples else {"decode_strategy": "greedy_search"}),
        )
        return tokens.tolist()

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.forward(self.paddle.to_tensor([tokens]))[0][0].numpy()


def _write_gguf(path: str, weights: str) -> None:
    import gguf

    given, architecture = settings(), gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(given[key])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, given["num_hidden_layers"])
    half_head = given["hidden_size"] // given["num_attention_heads"] // 2
    for name, array in published_weights().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves.
            halves = array.reshape(-1, 2, half_head, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        kind = gguf.GGMLQuantizationType[GGUF_TYPES[weights if array.ndim == 2 else "fp32"]]
        data = gguf.quantize(array.astype("float32"), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class OnLlamaCpp:
    """The model on llama.cpp. It decodes greedily, and one prompt at a time."""

    def __init__(self, weights: str, threads: int) -> None:
        import llama_cpp

        self.library, self.threads, self.folder = llama_cpp, threads, tempfile.TemporaryDirectory()
        _write_gguf(f"{self.folder.name}/model.gguf", weights)

    def load(self) -> None:
        threads = {"n_threads": self.threads, "n_threads_batch": self.threads}
        path = f"{self.folder.name}/model.gguf"
        self.model = self.library.Llama(path, n_ctx=CONTEXT, verbose=False, **threads)

    def drop_originals(self) -> None:
        """Does nothing, as llama.cpp keeps no float32 copy of its weights."""

    def _next_logits(self, tokens: list[int]) -> np.ndarray:
        self.model.eval(tokens)
        last = self.library.llama_get_logits_ith(self.model.ctx, -1)
        return np.ctypeslib.as_array(last, [self.model.n_vocab()])

    def generate(self, prompts: list, count: int, samples: bool, on_token: Callable) -> list:
        self.model.reset()
        tokens = []
        for _ in range(count):
            tokens.append(int(self._next_logits(tokens[-1:] or prompts[0]).argmax()))
            on_token()
        return [tokens]

    def logits(self, tokens: list[int]) -> np.ndarray:
        self.model.reset()
        return np.stack([self._next_logits([token]).copy() for token in tokens])
