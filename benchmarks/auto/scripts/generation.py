"""Continues some texts with SmolLM2-135M."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes  # noqa: F401  (It gives NumPy bfloat16.)
import paddle
from huggingface_hub import hf_hub_download
from paddleformers.transformers.llama import LlamaConfig, LlamaForCausalLM
from safetensors.numpy import load_file
from tokenizers import Tokenizer

SHARE = float(sys.argv[1])  # The argument is a share of the full run.
config, weights, vocabulary = (
    hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    for name in ("config.json", "model.safetensors", "tokenizer.json")
)
settings = {"torch_dtype": "float32", "head_dim": 64, "fuse_rms_norm": False}
model = LlamaForCausalLM(LlamaConfig(**json.loads(Path(config).read_text()) | settings)).eval()
published = load_file(weights)
published["lm_head.weight"] = published["model.embed_tokens.weight"]
for name, weight in model.state_dict().items():
    array = published[name].T if "_proj" in name else published[name]
    weight.set_value(array.astype("float32", order="C"))

tokenizer, tokens = Tokenizer.from_file(vocabulary), []
for name in sorted(topics)[: max(int(10 * SHARE), 1)]:
    ids = paddle.to_tensor([tokenizer.encode(topics[name][:200]).ids])
    count = int(min(500 * SHARE, 50))
    made, _ = model.generate(ids, max_new_tokens=count, decode_strategy="greedy_search")
    tokens += made[0].tolist()
print(tokens)
