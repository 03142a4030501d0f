"""PaddleNLP's GPT-2 and T5-small, with their published weights."""

import json
import runpy
from pathlib import Path
from types import ModuleType

import numpy as np
import paddle

REPOSITORIES = {"GPT-2": "openai-community/gpt2", "T5-small": "google-t5/t5-small"}
# Where PaddleNLP keeps each tensor of a block of GPT-2.
_GPT_BLOCK = {
    "norm1": "ln_1",
    "norm2": "ln_2",
    "linear1": "mlp.c_fc",
    "linear2": "mlp.c_proj",
    "self_attn.out_proj": "attn.c_proj",
}


def paddlenlp() -> ModuleType:
    """PaddleNLP's transformers, imported as the zoo does it."""
    zoo = runpy.run_path(str(Path(__file__).parents[2] / "tests/zoo/models.py"))
    return zoo["paddlenlp"]()


def fetch(name: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(REPOSITORIES[name], file)


def _gpt2(weights: dict[str, np.ndarray]) -> paddle.nn.Layer:
    nlp = paddlenlp()
    config = nlp.GPTConfig(
        vocab_size=50257, max_position_embeddings=1024, eos_token_id=50256, pad_token_id=50256
    )
    state = {
        "embeddings.word_embeddings.weight": weights["wte.weight"],
        "embeddings.position_embeddings.weight": weights["wpe.weight"],
    }
    for kind in "weight", "bias":
        state[f"decoder.norm.{kind}"] = weights[f"ln_f.{kind}"]
        for k in range(config.num_hidden_layers):
            parts = np.split(weights[f"h.{k}.attn.c_attn.{kind}"], 3, -1)
            block = {f"self_attn.{name}_proj": part for name, part in zip("qkv", parts)}
            block |= {own: weights[f"h.{k}.{name}.{kind}"] for own, name in _GPT_BLOCK.items()}
            state |= {f"decoder.layers.{k}.{name}.{kind}": x for name, x in block.items()}
    model = nlp.GPTForCausalLM(config)
    for name, parameter in model.gpt.state_dict().items():
        parameter.set_value(np.ascontiguousarray(state[name]))
    return model


def _t5(weights: dict[str, np.ndarray]) -> paddle.nn.Layer:
    nlp, settings = paddlenlp(), json.loads(Path(fetch("T5-small", "config.json")).read_text())
    taken = "vocab_size d_model d_kv d_ff num_layers num_heads decoder_start_token_id".split()
    model = nlp.T5ForConditionalGeneration(nlp.T5Config(**{x: settings[x] for x in taken}))
    for name, parameter in model.t5.state_dict().items():
        is_table = "shared" in name or "embed_tokens" in name or "attention_bias" in name
        value = weights.get(name, weights["shared.weight"])
        parameter.set_value(np.ascontiguousarray(value if is_table else value.T))
    return model


def load(name: str) -> paddle.nn.Layer:
    from safetensors.numpy import load_file

    build = {"GPT-2": _gpt2, "T5-small": _t5}[name]
    model = build(load_file(fetch(name, "model.safetensors")))
    model.eval()
    return model
