"""The old ops that sotjit compiles, a row for each. Paddle's own predictor runs all others.

A row is a call: `function arguments -> outputs ~ ignored`. The function is one of `converters`, or
else of `c_ops`. The outputs are `Out` unless it says otherwise, and `_` skips one. An argument is

    X, axis            the op's input or attribute of that name
    !RoisNum           an input that must be given
    Shape|shape        the first of them that is given, as numbers or as tensors that hold them
    #axis              an attribute that may name such tensors
    data_format=NCHW   a layout, with the one that "AnyLayout" stands for
    is_test            True, as Paddle's predictor makes it so
    'add', None, CPU   a constant

An attribute that a row does not name must have its default, and such an input must be absent. The
ignored ones have no effect on the old executor. Each row has a sample in the tests, which compare
it with that executor over its attributes.
"""

from __future__ import annotations

_CONV = "Input Filter strides paddings padding_algorithm"
_DECONV = (
    "Input Filter strides paddings output_padding #output_size padding_algorithm groups dilations"
)
_POOL = (
    "X #ksize strides paddings ceil_mode exclusive data_format={} pooling_type global_pooling"
    " adaptive padding_algorithm ~ use_cudnn"
)
_INDEXED_POOL = "X ksize strides paddings global_pooling adaptive ceil_mode -> Out Mask"
_RESIZE = (
    "X OutSize SizeTensor Scale data_layout=NHWC out_d out_h out_w scale interp_method"
    " align_corners align_mode"
)
_REDUCE = "X #dim keep_dim reduce_all"
_SHAPE = "ShapeTensor|ShapeTensorList|shape"
_BOUNDS = "StartsTensor|StartsTensorList|starts EndsTensor|EndsTensorList|ends"
_DEFORM = "strides paddings dilations deformable_groups groups im2col_step -> Output"
_NMS = "score_threshold nms_top_k keep_top_k nms_threshold normalized nms_eta background_label"
_ROIS = "X ROIs !RoisNum pooled_height pooled_width"
_BY_TENSOR = "fake_quantize X None None bit_length round_type"
_CALIBRATED = "in_test_mode is_test 'fake_quantize' X !InScale None bit_length round_type"
_AVERAGE = "InAccum InState moving_rate"
_LINEAR = "ZeroPoint InAccum InState bit_length qmin"

# These take one tensor `X`, or `X` and `Y`, and are the eager op of the same name.
_UNARY = """
    abs acos acosh angle as_complex as_real asin asinh atan atanh bitwise_not ceil conj cos cosh
    digamma erf erfinv exp expm1 floor imag is_empty l1_norm lgamma log log10 log1p log2 logical_not
    logsigmoid real reciprocal relu relu6 rsqrt sigmoid sign silu sin sinh softsign sqrt square
    squared_l2_norm swish tan tanh tanh_shrink trunc
"""
_BINARY = """
    bitwise_and bitwise_or bitwise_xor bmm complex dot equal_all kron logical_and logical_or
    logical_xor solve
"""

ROWS = {op: f"{op} X" for op in _UNARY.split()} | {op: f"{op} X Y" for op in _BINARY.split()}
ROWS |= {
    # Element by element
    "allclose": "closeness 'allclose' Input Other Rtol|rtol Atol|atol equal_nan",
    "atan2": "atan2 X1 X2",
    "bitwise_left_shift": "bitwise_left_shift x y is_arithmetic -> out",
    "bitwise_right_shift": "bitwise_right_shift x y is_arithmetic -> out",
    "brelu": "hardtanh X t_min t_max",
    "cast": "cast X out_dtype ~ in_dtype",
    "celu": "celu X alpha",
    "clip": "clip X Min|min Max|max",
    "copysign": "copysign x y -> out",
    "dropout": "dropout X None #dropout_prob is_test dropout_implementation 0 False",
    "elementwise_add": "elementwise 'add' X Y axis",
    "elementwise_div": "elementwise 'divide' X Y axis",
    "elementwise_floordiv": "elementwise 'floor_divide' X Y axis",
    "elementwise_fmax": "fmax X Y",
    "elementwise_fmin": "fmin X Y",
    "elementwise_heaviside": "heaviside X Y",
    "elementwise_max": "elementwise 'maximum' X Y axis",
    "elementwise_min": "elementwise 'minimum' X Y axis",
    "elementwise_mod": "elementwise 'remainder' X Y axis",
    "elementwise_mul": "elementwise 'multiply' X Y axis",
    "elementwise_pow": "elementwise 'elementwise_pow' X Y axis",
    "elementwise_sub": "elementwise 'subtract' X Y axis",
    "elu": "elu X alpha",
    "equal": "equal X Y ~ force_cpu",
    "gammaln": "gammaln x -> out",
    "gelu": "gelu X approximate",
    "greater_equal": "greater_equal X Y ~ force_cpu",
    "greater_than": "greater_than X Y ~ force_cpu",
    "hard_shrink": "hardshrink X threshold",
    "hard_sigmoid": "hardsigmoid X slope offset",
    "hard_swish": "hardswish X ~ threshold scale offset",
    "i0": "i0 x -> out",
    "i0e": "i0e x -> out",
    "i1": "i1 x -> out",
    "i1e": "i1e x -> out",
    "increment": "increment X step",
    "isclose": "closeness 'isclose' Input Other Rtol|rtol Atol|atol equal_nan",
    "isfinite_v2": "isfinite X",
    "isinf_v2": "isinf X",
    "isnan_v2": "isnan X",
    "leaky_relu": "leaky_relu X alpha",
    "lerp": "lerp X Y Weight",
    "less_equal": "less_equal X Y ~ force_cpu",
    "less_than": "less_than X Y ~ force_cpu",
    "logit": "logit X eps",
    "mish": "mish X threshold",
    "nextafter": "nextafter x y -> out",
    "not_equal": "not_equal X Y ~ force_cpu",
    "polygamma": "polygamma x n -> out",
    "pow": "pow X FactorTensor|factor",
    "prelu": "prelu X Alpha data_format mode",
    "round": "round X decimals",
    "rrelu": "rrelu X lower upper is_test",
    "scale": "scale X ScaleTensor|scale BiasTensor|bias bias_after_scale",
    "selu": "selu X scale alpha",
    "softplus": "softplus X beta threshold",
    "softshrink": "softshrink X lambda",
    "stanh": "stanh X scale_a scale_b",
    "sum": "add_n X",
    "swiglu": "swiglu x y -> out",
    "thresholded_relu": "thresholded_relu X threshold value",
    "where": "where Condition X Y",
    # New tensors
    "assign": "assign !X",
    "assign_value": "assign_value values shape dtype",
    "empty": f"empty {_SHAPE} dtype CPU",
    "eye": "eye #num_rows #num_columns dtype CPU",
    "fill_any": "fill_any_like X value None",
    "fill_any_like": "fill_any_like X value dtype",
    "fill_constant": f"fill_constant {_SHAPE} ValueTensor|value str_value dtype ~ force_cpu",
    "fill_constant_batch_size_like": (
        "fill_like_batch Input shape input_dim_idx output_dim_idx value str_value dtype ~ force_cpu"
    ),
    "gaussian_random": f"gaussian {_SHAPE} mean std seed dtype CPU",
    "linspace": "linspace Start Stop Num dtype CPU",
    "logspace": "logspace Start Stop Num Base dtype CPU",
    "one_hot_v2": "one_hot X depth_tensor|depth",
    "range": "arange Start End Step",
    "sequence_mask": "sequence_mask X MaxLenTensor|maxlen out_dtype -> Y",
    "shape": "shape Input",
    "shape64": "shape64 input -> out",
    "share_data": "assign X",
    "size": "numel Input",
    "tril_indices": "tril_indices rows cols offset dtype CPU -> out",
    "triu_indices": "triu_indices row col offset dtype CPU -> out",
    "uniform_random": f"uniform {_SHAPE} dtype #min #max seed CPU",
    # Moving elements
    "broadcast_tensors": "broadcast_tensors X",
    "channel_shuffle": "channel_shuffle X groups data_format",
    "concat": "concat X AxisTensor|axis",
    "crop_tensor": "crop X ShapeTensor|Shape|shape OffsetsTensor|Offsets|offsets",
    "diag_embed": "diag_embed Input offset dim1 dim2",
    "diag_v2": "diag X offset padding_value",
    "diagonal": "diagonal Input offset axis1 axis2",
    "expand": "tile X ExpandTimes|expand_times_tensor|expand_times",
    "expand_as_v2": "expand_as X Y target_shape",
    "expand_v2": "expand X Shape|expand_shapes_tensor|shape",
    "flatten2": "flatten_to_matrix X axis",
    "flatten_contiguous_range": "flatten X start_axis stop_axis",
    "flip": "flip X axis",
    "fold": "fold X output_sizes kernel_sizes strides paddings dilations -> Y",
    "frame": "frame X frame_length hop_length axis",
    "meshgrid": "meshgrid X",
    "overlap_add": "overlap_add X hop_length axis",
    "pad": "pad X paddings #pad_value",
    "pad3d": "pad3d X Paddings|paddings mode value data_format",
    "pixel_shuffle": "pixel_shuffle X upscale_factor data_format=NCHW",
    "pixel_unshuffle": "pixel_unshuffle X downscale_factor data_format",
    "repeat_interleave": "repeat_interleave X RepeatsTensor Repeats dim",
    "reshape": "reshape X ShapeTensor|Shape|shape",
    "reshape2": "reshape X ShapeTensor|Shape|shape",
    "reverse": "flip X #axis",
    "roll": "roll X ShiftsTensor|shifts axis",
    "shuffle_channel": "channel_shuffle X group 'NCHW'",
    "slice": f"slice Input axes {_BOUNDS} infer_flags decrease_axis",
    "split": "split X SectionsTensorList|sections num AxisTensor|axis",
    "squeeze2": "squeeze X #axes",
    "stack": "stack X axis -> Y",
    "strided_slice": (
        f"strided_slice Input axes {_BOUNDS} StridesTensor|StridesTensorList|strides decrease_axis"
        " ~ infer_flags"
    ),
    "temporal_shift": "temporal_shift X seg_num shift_ratio data_format",
    "tile": "tile X RepeatTimes|repeat_times_tensor|repeat_times",
    "transpose": "transpose X axis",
    "transpose2": "transpose X axis",
    "tril_triu": "triangle X diagonal lower",
    "unbind": "unbind X axis",
    "unfold": "unfold X kernel_sizes strides paddings dilations -> Y",
    "unsqueeze2": "unsqueeze X AxesTensorList|AxesTensor|axes",
    "unstack": "unstack X axis num -> Y",
    # Indices
    "fill_diagonal": "fill_diagonal X value offset wrap",
    "fill_diagonal_tensor": "fill_diagonal_tensor X Y offset dim1 dim2",
    "gather": "gather X Index Axis|axis",
    "gather_nd": "gather_nd X Index",
    "gather_tree": "gather_tree Ids Parents",
    "index_add": "index_add X Index AddValue axis",
    "index_put": "index_put x indices value accumulate -> out",
    "index_sample": "index_sample X Index",
    "index_select": "index_select X Index dim",
    "lookup_table": "lookup_table Ids W padding_idx ~ is_sparse is_test",
    "lookup_table_v2": "embedding Ids W padding_idx False",
    "masked_fill": "masked_fill x mask value -> out",
    "masked_select": "masked_select X Mask -> Y",
    "multiplex": "multiplex X Ids",
    "put_along_axis": "put_along_axis Input Index Value Axis Reduce Include_self -> Result",
    "scatter": "scatter X Ids Updates overwrite",
    "scatter_nd_add": "scatter_nd_add X Index Updates",
    "searchsorted": "searchsorted SortedSequence Values out_int32 right",
    "set_value": (
        "set_value Input ValueTensor values shape dtype StartsTensorList|starts EndsTensorList|ends"
        " StepsTensorList|steps axes decrease_axes none_axes"
    ),
    "shard_index": "shard_index X index_num nshards shard_id ignore_value",
    "take_along_axis": "take_along_axis Input Index Axis -> Result",
    "where_index": "nonzero Condition",
    # Reductions, scans and sorts
    "arg_max": "position 'argmax' X #axis keepdims flatten dtype",
    "arg_min": "position 'argmin' X #axis keepdims flatten dtype",
    "argsort": "argsort X axis descending stable -> Out Indices",
    "bincount": "bincount X Weights #minlength",
    "clip_by_norm": "clip_by_norm X max_norm",
    "cummax": "cummax x axis dtype -> out indices",
    "cummin": "cummin x axis dtype -> out indices",
    "cumprod": "cumprod X dim exclusive reverse",
    "cumsum": "cumsum X #axis flatten exclusive reverse",
    "dist": "dist X Y p",
    "frobenius_norm": "frobenius_norm X dim keep_dim reduce_all",
    "histogram": "histogram X Weight bins min max density",
    "kthvalue": "kthvalue X k axis keepdim -> Out Indices",
    "log_softmax": "log_softmax X axis",
    "logcumsumexp": "logcumsumexp X axis flatten exclusive reverse",
    "logsumexp": "reduce 'logsumexp' X axis keepdim reduce_all",
    "maxout": "maxout X groups axis",
    "mean": "mean_all X",
    "mode": "mode X axis keepdim -> Out Indices",
    "nanmedian": "nanmedian X axis keepdim mode -> Out MedianIndex",
    "norm": "l2_normalize X axis epsilon ~ is_test",
    "p_norm": "p_norm X porder axis epsilon keepdim asvector",
    "reduce_all": f"reduce 'all' {_REDUCE}",
    "reduce_amax": f"extreme 'amax' {_REDUCE}",
    "reduce_amin": f"extreme 'amin' {_REDUCE}",
    "reduce_any": f"reduce 'any' {_REDUCE}",
    "reduce_max": f"reduce 'max' {_REDUCE}",
    "reduce_mean": f"reduce 'mean' {_REDUCE}",
    "reduce_min": f"reduce 'min' {_REDUCE}",
    "reduce_prod": f"prod {_REDUCE}",
    "reduce_sum": f"reduce_sum {_REDUCE} out_dtype ~ in_dtype",
    "renorm": "renorm X p axis max_norm",
    "segment_pool": "segment_pool X SegmentIds pooltype",
    "softmax": "softmax X axis",
    "top_k": "topk X K|k -1 True True -> Out Indices",
    "top_k_v2": "topk X K|k axis largest sorted -> Out Indices",
    "trace": "trace Input offset axis1 axis2",
    "unique": (
        "unique X return_index return_inverse return_counts axis dtype is_sorted"
        " -> Out Indices Index Counts"
    ),
    "unique_consecutive": (
        "unique_consecutive X return_inverse return_counts axis dtype -> Out Index Counts"
    ),
    # Linear algebra and spectra
    "addmm": "addmm Input X Y Beta Alpha",
    "bilinear_tensor_product": "bilinear X Y Weight Bias",
    "cholesky": "cholesky X upper",
    "cholesky_solve": "cholesky_solve X Y upper",
    "cross": "cross X Y dim",
    "determinant": "det Input",
    "eigh": "eigh X UPLO -> Eigenvalues Eigenvectors",
    "eigvalsh": "eigvalsh X UPLO True -> Eigenvalues ~ is_test",
    "einsum": "einsum Operands equation",
    "fc": "fc Input W Bias in_num_col_dims activation_type",
    "fft_c2c": "fft_c2c X axes normalization forward",
    "fft_c2r": "fft_c2r X axes normalization forward last_dim_size",
    "fft_r2c": "fft_r2c X axes normalization forward onesided",
    "inverse": "inverse Input -> Output",
    "matmul": "scaled_matmul X Y transpose_X transpose_Y alpha",
    "matmul_v2": "matmul X Y trans_x trans_y",
    "matrix_power": "matrix_power X n",
    "mul": "mul X Y x_num_col_dims y_num_col_dims",
    "multi_dot": "multi_dot X",
    "mv": "mv X Vec",
    "qr": "qr X mode -> Q R",
    "slogdeterminant": "slogdet Input",
    "stft": "stft X Window n_fft hop_length normalized onesided",
    "svd": "svd X full_matrices -> U S VH",
    "triangular_solve": "triangular_solve X Y upper transpose unitriangular",
    # Layers
    "add_position_encoding": "add_position_encoding X alpha beta",
    "affine_channel": "affine_channel X Scale Bias data_layout=NHWC",
    "affine_grid": "affine_grid Theta OutputShape|output_shape align_corners -> Output",
    "batch_norm": (
        "batch_norm X Mean Variance Scale Bias is_test momentum epsilon data_layout"
        " use_global_stats False -> Y ~ MomentumTensor"
    ),
    "bicubic_interp_v2": f"bicubic_interp {_RESIZE}",
    "bilinear_interp": f"resize 'bilinear_interp' {_RESIZE}",
    "bilinear_interp_v2": f"bilinear_interp {_RESIZE}",
    "conv2d": f"conv2d {_CONV} dilations groups data_format=NCHW -> Output",
    "conv2d_transpose": f"conv2d_transpose {_DECONV} data_format=NCHW -> Output",
    "conv3d": f"conv3d {_CONV} groups dilations data_format=NCDHW -> Output",
    "conv3d_transpose": f"conv3d_transpose {_DECONV} data_format=NCHW -> Output",
    "crf_decoding": "crf_decoding Emission Transition Label !Length -> ViterbiPath",
    "deformable_conv": f"deformable_conv Input Offset Filter Mask {_DEFORM}",
    "deformable_conv_v1": f"deformable_conv Input Offset Filter None {_DEFORM}",
    "depthwise_conv2d": f"depthwise_conv2d {_CONV} groups dilations data_format=NCHW -> Output",
    "depthwise_conv2d_transpose": (
        f"depthwise_conv2d_transpose {_DECONV} data_format=NCHW -> Output"
    ),
    "grid_sampler": "grid_sample X Grid mode padding_mode align_corners -> Output",
    "group_norm": "group_norm X Scale Bias epsilon groups data_layout -> Y",
    "gru_unit": (
        "gru_unit Input HiddenPrev Weight Bias activation gate_activation origin_mode -> Hidden"
    ),
    "instance_norm": "instance_norm X Scale Bias epsilon -> Y ~ data_format",
    "layer_norm": "layer_norm X Scale Bias epsilon begin_norm_axis -> Y",
    "linear_interp_v2": f"linear_interp {_RESIZE}",
    "max_pool2d_with_index": f"max_pool2d_with_index {_INDEXED_POOL}",
    "max_pool3d_with_index": f"max_pool3d_with_index {_INDEXED_POOL}",
    "nearest_interp": f"resize 'nearest_interp' {_RESIZE}",
    "nearest_interp_v2": f"nearest_interp {_RESIZE}",
    "pool2d": f"pool2d {_POOL.format('NCHW')}",
    "pool3d": f"pool3d {_POOL.format('NCDHW')}",
    "rnn": (
        "rnn Input PreState WeightList SequenceLength None dropout_prob is_bidirec input_size"
        " hidden_size num_layers mode seed is_test -> Out _ State"
    ),
    "spectral_norm": "spectral_norm Weight U V dim power_iters eps",
    "trilinear_interp_v2": f"trilinear_interp {_RESIZE}",
    "unpool": "unpool X Indices ksize strides paddings #output_size data_format ~ unpooling_type",
    "unpool3d": "unpool3d X Indices ksize strides paddings output_size data_format",
    "viterbi_decode": "viterbi_decode Input Transition Length include_bos_eos_tag -> Scores Path",
    # Losses
    "accuracy": "accuracy Out Indices Label -> Accuracy Correct Total",
    "bce_loss": "bce_loss X Label",
    "huber_loss": "huber_loss X Y delta",
    "kldiv_loss": "kldiv_loss X Target reduction log_target -> Loss",
    "label_smooth": "label_smooth X PriorDist epsilon",
    "log_loss": "log_loss Predicted Labels epsilon -> Loss",
    "nll_loss": "nll_loss X Label Weight ignore_index reduction -> Out Total_weight",
    "sigmoid_cross_entropy_with_logits": (
        "sigmoid_cross_entropy_with_logits X Label pos_weight normalize ignore_index"
    ),
    "softmax_with_cross_entropy": (
        "cross_entropy_with_softmax Logits Label soft_label use_softmax numeric_stable_mode"
        " ignore_index axis -> Softmax Loss"
    ),
    # Detection
    "box_coder": (
        "box_coder PriorBox PriorBoxVar TargetBox code_type box_normalized axis variance"
        " -> OutputBox"
    ),
    "distribute_fpn_proposals": (
        "distribute_fpn_proposals FpnRois !RoisNum min_level max_level refer_level refer_scale"
        " pixel_offset -> MultiFpnRois MultiLevelRoIsNum RestoreIndex"
    ),
    "generate_proposals_v2": (
        "generate_proposals Scores BboxDeltas ImShape Anchors Variances pre_nms_topN post_nms_topN"
        " nms_thresh min_size eta pixel_offset -> RpnRois RpnRoiProbs RpnRoisNum"
    ),
    "matrix_nms": (
        "matrix_nms BBoxes Scores score_threshold nms_top_k keep_top_k post_threshold use_gaussian"
        " gaussian_sigma background_label normalized -> Out Index RoisNum"
    ),
    "multiclass_nms": f"multiclass_nms BBoxes Scores {_NMS}",
    "multiclass_nms3": f"multiclass_nms3 BBoxes Scores RoisNum {_NMS} -> Out Index NmsRoisNum",
    "nms": "nms Boxes iou_threshold -> KeepBoxesIdxs",
    "prior_box": (
        "prior_box Input Image min_sizes max_sizes aspect_ratios variances flip clip step_w step_h"
        " offset min_max_aspect_ratios_order -> Boxes Variances"
    ),
    "psroi_pool": f"psroi_pool {_ROIS} output_channels spatial_scale",
    "roi_align": f"roi_align {_ROIS} spatial_scale sampling_ratio aligned",
    "roi_pool": f"roi_pool {_ROIS} spatial_scale",
    "yolo_box": (
        "yolo_box X ImgSize anchors class_num conf_thresh downsample_ratio clip_bbox scale_x_y"
        " iou_aware iou_aware_factor -> Boxes Scores"
    ),
    # Quantization
    "dequantize_linear": (
        f"dequantize_linear X !Scale quant_axis qmax only_observer -> Y ~ {_LINEAR} round_type"
        " is_test"
    ),
    "fake_channel_wise_dequantize_max_abs": (
        "fake_dequantize_channels X !Scales quant_bits quant_axis x_num_col_dims"
    ),
    "fake_channel_wise_quantize_abs_max": (
        "in_test_mode is_test 'fake_quantize' X !OutScale quant_axis bit_length round_type False"
    ),
    "fake_channel_wise_quantize_dequantize_abs_max": (
        "fake_quantize X None quant_axis bit_length round_type True -> Out OutScale"
    ),
    "fake_dequantize_max_abs": "fake_dequantize X !Scale max_range",
    "fake_quantize_abs_max": f"{_BY_TENSOR} False -> Out OutScale",
    "fake_quantize_dequantize_abs_max": f"{_BY_TENSOR} True -> Out OutScale",
    "fake_quantize_dequantize_moving_average_abs_max": f"{_CALIBRATED} True ~ {_AVERAGE}",
    "fake_quantize_moving_average_abs_max": f"{_CALIBRATED} False ~ {_AVERAGE}",
    "fake_quantize_range_abs_max": f"{_CALIBRATED} False ~ Iter window_size",
    "moving_average_abs_max_scale": f"in_test_mode is_test 'assign' X ~ {_AVERAGE}",
    "quantize_linear": (
        "in_test_mode is_test 'quantize_linear' X !Scale quant_axis qmax round_type only_observer"
        f" -> Y ~ {_LINEAR}"
    ),
    # Arrays of tensors, and control flow
    "assert": "check Cond -> _ ~ Data summarize",
    "lod_array_length": "array_length X",
    "read_from_array": "array_read X I",
    "select_input": "select X Mask",
    "tensor_array_to_tensor": "array_to_tensor X axis use_stack -> Out OutIndex",
    "write_to_array": "write_to_array X I",
}

_LAYOUTS = "NCHW", "NHWC", "NCDHW", "NDHWC"
# The strings that an attribute may hold, whichever op has it.
CHOICES = {
    "activation_type": ("", "relu"),
    "code_type": ("encode_center_size", "decode_center_size"),
    "data_format": _LAYOUTS,
    "data_layout": _LAYOUTS,
    "dropout_implementation": ("downgrade_in_infer", "upscale_in_train"),
    "interp_method": ("nearest", "linear", "bilinear", "bicubic", "trilinear"),
    "mode": (
        *("all", "channel", "element", "constant", "reflect", "replicate", "circular"),
        *("bilinear", "nearest", "LSTM", "GRU", "RNN_TANH", "RNN_RELU", "reduced", "complete"),
        *("avg", "min"),
    ),
    "normalization": ("forward", "backward", "ortho"),
    "padding_algorithm": ("EXPLICIT", "SAME", "VALID"),
    "padding_mode": ("zeros", "border", "reflection"),
    "pooling_type": ("max", "avg"),
    "pooltype": ("SUM", "MEAN", "MAX", "MIN"),
    "Reduce": ("assign", "add", "mul", "multiply"),
    "reduction": ("none", "mean", "sum", "batchmean"),
    "UPLO": ("L", "U"),
}

# Any op may have these, beside its row's. Other values make the executor transpose its inputs, or
# choose oneDNN's kernels and what those fuse.
INERT = {
    "data_format": ("AnyLayout", "NCHW"),
    "force_fp32_output": (False,),
    "fuse_activation": ("",),
    "fuse_brelu": (False,),
    "fuse_relu": (False,),
    "fuse_relu_before_depthwise_conv": (False,),
    "fuse_residual_connection": (False,),
    "fuse_with_relu": (False,),
    "mkldnn_data_type": ("float32", ""),
    "onednn_data_type": ("float32", ""),
    "use_mkldnn": (False,),
    "use_onednn": (False,),
    "use_quantizer": (False,),
}
