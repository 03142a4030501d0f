"""Published Paddle models with random weights and tiny sizes, from requirements.txt's packages.

Several of these packages patch Paddle on import, so each model needs a process of its own. A
builder takes the batch size `b` and a step `s` in sequence length or image side, and gives
(layer, args, kwargs). Nothing is downloaded.
"""

import importlib.util
import sys

import numpy as np
import paddle

MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def ready(name):
    """A model in the mode that it is used in, and a function of (args, kwargs) that calls it."""
    paddle.seed(0)
    layer = MODELS[name]()[0]
    layer.train() if name.startswith("det_") else layer.eval()
    return layer, lambda args, kwargs: layer(*args, **kwargs)


def bare(*names):
    """Register packages without their __init__.py, which pull in trainers, servers and data."""
    for n in names:
        if n not in sys.modules:
            m = importlib.util.module_from_spec(importlib.util.find_spec(n))
            sys.modules[n] = m
            if "." in n:
                setattr(sys.modules[n.rpartition(".")[0]], n.rpartition(".")[2], m)


def rnd(*shape):
    return paddle.to_tensor(np.random.RandomState(0).randn(*shape).astype("float32"))


def ids(b, s):
    return paddle.to_tensor(np.random.RandomState(0).randint(3, 100, (b, 8 + s)).astype("int64"))


def mask(b, s):
    return paddle.ones([b, 8 + s], "int64")


LLM = dict(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    fuse_rms_norm=False,
    max_position_embeddings=128,
)


def _pf(mod, cfg, cls, b, s, **kw):
    M = importlib.import_module(f"paddleformers.transformers.{mod}.modeling")
    C = importlib.import_module(f"paddleformers.transformers.{mod}.configuration")
    return (
        getattr(M, cls)(getattr(C, cfg)(**LLM, **kw)),
        (),
        dict(input_ids=ids(b, s), attention_mask=mask(b, s), return_dict=True, use_cache=False),
    )


@model
def pf_llama(b=2, s=0):
    return _pf("llama", "LlamaConfig", "LlamaForCausalLM", b, s)


@model
def pf_ernie45(b=2, s=0):
    return _pf("ernie4_5", "Ernie4_5Config", "Ernie4_5ForCausalLM", b, s)


def paddlenlp():
    bare("paddlenlp")
    sys.modules["paddlenlp"].__version__ = "2.8.1"
    import aistudio_sdk.hub

    aistudio_sdk.hub.download = None  # removed in aistudio-sdk 0.3; never called here
    import paddlenlp.data  # noqa: F401  (first: the imports are circular)
    import paddlenlp.transformers as T

    return T


ENC = dict(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    max_position_embeddings=128,
)


@model
def nlp_bert(b=2, s=0):
    T = paddlenlp()
    return (
        T.BertForSequenceClassification(T.BertConfig(**ENC)),
        (ids(b, s),),
        dict(return_dict=True),
    )


@model
def nlp_t5(b=2, s=0):
    T = paddlenlp()
    c = T.T5Config(
        vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0
    )
    return (
        T.T5ForConditionalGeneration(c),
        (),
        dict(input_ids=ids(b, s), decoder_input_ids=ids(b, s), return_dict=True, use_cache=False),
    )


def _clas(sub):
    p = "paddleclas.ppcls.arch.backbone"
    bare(
        "paddleclas",
        "paddleclas.ppcls",
        "paddleclas.ppcls.arch",
        "paddleclas.ppcls.utils",
        p,
        p + ".legendary_models",
        p + ".model_zoo",
    )
    return importlib.import_module(f"{p}.{sub}")


@model
def clas_vit(b=2, s=0):
    return (
        _clas("model_zoo.vision_transformer").VisionTransformer(
            img_size=32, patch_size=8, class_num=10, embed_dim=32, depth=2, num_heads=4
        ),
        (rnd(b, 3, 32, 32),),
        {},
    )


@model
def clas_lcnet(b=2, s=0):
    return (
        _clas("legendary_models.pp_lcnet").PPLCNet_x0_25(class_num=10, dropout_prob=0.0),
        (rnd(b, 3, 64 + 32 * s, 64 + 32 * s),),
        {},
    )


def _seg():
    bare("paddleseg")
    import paddleseg.models as M

    return M


@model
def seg_bisenetv2(b=2, s=0):
    return _seg().BiSeNetV2(num_classes=3), (rnd(b, 3, 64 + 32 * s, 64 + 32 * s),), {}


@model
def det_ppyoloe(b=2, s=0):
    bare(
        "ppdet",
        "ppdet.modeling",
        "ppdet.modeling.backbones",
        "ppdet.modeling.necks",
        "ppdet.modeling.heads",
        "ppdet.modeling.architectures",
    )
    # In this order: the package's imports are circular.
    # isort: off
    from ppdet.modeling.backbones.cspresnet import CSPResNet
    from ppdet.modeling.necks.custom_pan import CustomCSPPAN
    from ppdet.modeling.heads.ppyoloe_head import PPYOLOEHead
    from ppdet.modeling.architectures.yolo import YOLOv3
    from ppdet.modeling.assigners import ATSSAssigner, TaskAlignedAssigner
    from ppdet.modeling.layers import MultiClassNMS
    # isort: on

    w, n = dict(width_mult=0.125, depth_mult=0.33), 96 + 32 * s
    head = PPYOLOEHead(
        in_channels=[96, 48, 24],
        num_classes=3,
        static_assigner=ATSSAssigner(9, num_classes=3),
        assigner=TaskAlignedAssigner(),
        static_assigner_epoch=0,
        nms=MultiClassNMS(score_threshold=0.001, keep_top_k=10),
    )
    m = YOLOv3(
        CSPResNet(return_idx=[1, 2, 3], **w),
        CustomCSPPAN([32, 64, 128], [768, 384, 192], spp=True, act="swish", **w),
        head,
        post_process=None,
    )
    return (
        m,
        (
            dict(
                image=rnd(b, 3, n, n),
                im_shape=paddle.full([b, 2], float(n)),
                scale_factor=paddle.ones([b, 2]),
                epoch_id=1,
                gt_class=paddle.ones([b, 1, 1], "int64"),
                gt_bbox=paddle.to_tensor([[[8.0, 8.0, 70.0, 60.0]]] * b),
                pad_gt_mask=paddle.ones([b, 1, 1]),
            ),
        ),
        {},
    )


def _diff():
    paddlenlp()
    import huggingface_hub as H
    import huggingface_hub.constants as HC  # names removed in hub 1.x; never called here

    HC.hf_cache_home = HC.HF_HOME
    H.HfFolder = H.cached_download = None
    import huggingface_hub.file_download as HF

    HF._request_wrapper = None
    import ppdiffusers

    return ppdiffusers


@model
def diff_unet(b=2, s=0):
    m = _diff().UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=16,
        attention_head_dim=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    return m, (rnd(b, 4, 8 + 2 * s, 8 + 2 * s), paddle.to_tensor([10]), rnd(b, 5, 16)), {}


@model
def sci_pinn(b=2, s=0):
    """A Laplace residual through ppsci's own hessian, which calls paddle.grad."""
    bare("ppsci", "ppsci.arch", "ppsci.utils")
    from ppsci.arch.mlp import MLP
    from ppsci.autodiff import clear, hessian

    class PINN(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.net = MLP(("x", "y"), ("u",), 4, 16)

        def forward(self, d):
            u = self.net(d)["u"]
            r = hessian(u, d["x"]) + hessian(u, d["y"])
            clear()
            return r

    x, y = rnd(b * 4 + s, 1), rnd(b * 4 + s, 1) * 0.5 + 1
    x.stop_gradient = y.stop_gradient = False
    return PINN(), (dict(x=x, y=y),), {}
