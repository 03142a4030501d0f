"""The names of the workloads and of the engines, and which engine runs what."""

# These exist for PyTorch too, with the same shapes.
REFERENCE = (
    "tiny_chain",
    "gelu_norm",
    "lstm_loop",
    "early_exit",
    "decode",
    "encoder_infer",
    "encoder_train",
    "resnet18_infer",
    "mobilenet_infer",
    "resnet18_train",
)
# These check that the gains hold for other kinds of model and for awkward sizes.
OTHER = ("gru_train", "column_stats", "prime_mlp_train", "unet_train", "item_loop")
# Whole training steps, which exist for PyTorch and JAX too.
STEPS = ("tiny_step", "mlp_step", "pinn_step", "finetune_step")
# Matrix products and convolutions take most of the time of these.
HEAVY = ("encoder_infer", "encoder_train", "resnet18_infer", "mobilenet_infer", "resnet18_train")
# Next to no work, so its peak memory is what an engine costs before it has a model or data.
MINIMAL = "minimal_infer"
# Each step of these does other work. So a round is a number of steps, the same for every engine.
STEPS_PER_ROUND = {"decode": 2, "minilm_step": 2}

ENGINES = {
    "eager": "Paddle eager",
    "paddle_sot": "Paddle SOT",
    "paddle_inference": "Paddle Inference",
    "torch_eager": "PyTorch eager",
    "torch_compile": "torch.compile",
    "sotjit": "sotjit",
    "sotjit_frozen": "sotjit, frozen",
}
FROZEN = ("paddle_inference", "sotjit_frozen")


def is_torch(engine: str) -> bool:
    return engine.startswith("torch")


def is_paddles(engine: str) -> bool:
    return not is_torch(engine) and engine != "jax"


def is_ours(engine: str) -> bool:
    return engine.startswith("sotjit")


def eager_of(engine: str) -> str:
    """The name of the eager engine of `engine`'s framework."""
    return "torch_eager" if is_torch(engine) else "eager"


def runs(engine: str, workload: str) -> bool:
    if engine in FROZEN:
        return workload.endswith("_infer")
    return workload in (*REFERENCE, *STEPS, MINIMAL) or is_paddles(engine)
