"""The part of MindSpore Lite 2.7's FlatBuffers schema that we read and write."""

# ruff: noqa: SIM905
import numpy as np

IDENTIFIER = b"MSL2"

DTYPES = {
    code: np.dtype(name)
    for code, name in enumerate(
        "bool int32 int8 int16 int32 int64 uint32 uint8 uint16 uint32 uint64 float32 float16 float32 float64".split(),
        30,
    )
}
"""31, 36 and 41 are unsized aliases of the codes that follow them."""
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
FLOAT32 = DTYPE_CODES[np.dtype(np.float32)]

ENUMS = {
    "ResizeMethod": "i8 LINEAR NEAREST CUBIC",
    "CoordinateTransformMode": "i8 ASYMMETRIC ALIGN_CORNERS HALF_PIXEL",
    "NearestMode": "i8 NORMAL ROUND_HALF_DOWN ROUND_HALF_UP FLOOR CEIL",
    "Format": (
        "i32 NCHW NHWC NHWC4 HWKC HWCK KCHW CKHW KHWC CHWK HW HW4 NC NC4 NC4HW4 NUM_OF_FORMAT NCDHW NWC NCW NC8HW8"
    ),
    "ActivationType": (
        "i8 NO_ACTIVATION RELU SIGMOID RELU6 ELU LEAKY_RELU ABS RELU1 SOFTSIGN SOFTPLUS TANH SELU HSWISH HSIGMOID "
        "THRESHOLDRELU LINEAR HARD_TANH SIGN SWISH GELU FAST_GELU UNKNOWN"
    ),
    "ReduceMode": (
        "i8 ReduceMean ReduceMax ReduceMin ReduceProd ReduceSum ReduceSumSquare ReduceASum ReduceAll ReduceL2"
    ),
    "EltwiseMode": "i8 PROD SUM MAXIMUM UNKNOWN",
    "PadMode": "i8 PAD SAME VALID",
    "RoundMode": "i8 FLOOR CEIL",
    "PaddingMode": "i8 CONSTANT REFLECT SYMMETRIC MODE_RESERVED",
    "Reduction": "i8 REDUCTION_SUM MEAN NONE",
    "WeightQuantCompressType": "i32 NONE INDEXING SPARSE FSE BITPACKING FSE_INT FSE_INFER",
    "QuantType": "i32 QUANT_NONE AwareTraining WeightQuant PostTraining QUANT_WEIGHT QUANT_ALL QUANT_DYNAMIC",
}
"""Each enum's wire type, then its members from 0."""

PRIMITIVES = """
NONE Abs Activation ActivationGrad Adam AddFusion AdderFusion AddGrad AddN All ApplyMomentum ArgMaxFusion ArgMinFusion
Assert Assign AssignAdd AudioSpectrogram AvgPoolFusion AvgPoolGrad BatchNorm BatchNormGrad BatchToSpace BatchToSpaceND
BiasAdd BinaryCrossEntropy BinaryCrossEntropyGrad BiasAddGrad BroadcastTo Cast Ceil Clip Concat Attention
Conv2DBackpropFilterFusion Conv2DBackpropInputFusion Conv2DFusion Conv2dTransposeFusion Cos ConstantOfShape Crop
CustomExtractFeatures CustomNormalize CustomPredict DeConv2DGradFilter Depend DepthToSpace DetectionPostProcess
DivFusion DivGrad Dropout DropoutGrad Elu Eltwise Equal EmbeddingLookupFusion ExpFusion ExpandDims
FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel FftReal FftImag Flatten FlattenGrad Floor FloorDiv FloorMod
Fill FullConnection FusedBatchNorm Gather GatherNd Greater GreaterEqual HashtableLookup InstanceNorm LayerNormFusion
LeakyRelu Less LessEqual Log LogGrad LogicalAnd LogicalNot LogicalOr LpNormalization LRN LshProjection LSTM
L2NormalizeFusion MatMulFusion Maximum MaximumGrad MaxPoolFusion MaxPoolGrad SwitchLayer Mfcc Minimum MinimumGrad Mod
MulFusion MulGrad Neg NegGrad NotEqual NonMaxSuppression OneHot OnesLike PadFusion PartialFusion PowerGrad PowFusion
PriorBox PReLUFusion QuantDTypeCast Rank Range Reciprocal RealDiv ReduceFusion Reshape Resize ReverseSequence
ReverseV2 Rfft ROIPooling Round Rsqrt ScaleFusion ScatterNd SGD Shape SigmoidCrossEntropyWithLogits
SigmoidCrossEntropyWithLogitsGrad Sin SkipGram SliceFusion SmoothL1Loss SmoothL1LossGrad Softmax
SoftmaxCrossEntropyWithLogits SpaceToBatch SpaceToBatchND SpaceToDepth SparseSoftmaxCrossEntropyWithLogits
SparseToDense Split Sqrt Squeeze Square SquaredDifference Stack StridedSlice SubFusion SubGrad Switch
TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem TensorListStack TileFusion TopKFusion
Transpose Unique UnsortedSegmentSum Unsqueeze Unstack LSTMGrad Where ZerosLike Select ScatterNdUpdate GRU NonZero
InvertPermutation Size RandomStandardNormal CropAndResize Erf StridedSliceGrad IsFinite LinSpace UniformReal AbsGrad
RsqrtGrad SqrtGrad LayerNormGrad ResizeGrad Splice LogSoftmax Call Custom CumSum SplitWithOverlap GenOP RaggedRange
GLU TensorArray TensorArrayRead TensorArrayWrite Affine AllGather ReduceScatter DynamicQuant LSTMGradData
LSTMGradWeight RandomNormal NLLLoss NLLLossGrad FormatTranspose GatherD GroupNormFusion Log1p TensorScatterAdd
SparseFillEmptyRows SparseReshape SparseSegmentSum ScatterElements Triu Tril AdamWeightDecay FillV2
""".split()
"""The ops, in the order of their union tags."""

_POOL = (
    "kernel_size:[i64] strides:[i64] pad:[i64] pad_mode:PadMode round_mode:RoundMode format:Format global:bool "
    "activation_type:ActivationType"
)
_WINDOW = "format:Format kernel_size:[i64] stride:[i64] dilation:[i64] pad_mode:PadMode"
_CONV = "pad_list:[i64] mode:i64 group:i64 in_channel:i64 out_channel:i64 activation_type:ActivationType"
_LSTM = (
    "bidirectional:bool has_bias:bool input_size:i64 hidden_size:i64 num_layers:i64 num_directions:i64 "
    "dropout:f32 zoneout_cell:f32 zoneout_hidden:f32"
)

TABLES = {
    "MetaGraph": (
        "name:text version:text fmkType:i32 inputIndex:[u32] outputIndex:[u32] mempoolSize:u32 nodes:[CNode] "
        "allTensors:[Tensor] subGraph:[SubGraph] obfuscate:bool obfMetaData:[u8]"
    ),
    "SubGraph": "name:text inputIndices:[u32] outputIndices:[u32] nodeIndices:[u32] tensorIndices:[u32]",
    "CNode": (
        "name:text nodeType:i32 primitive:Primitive inputIndex:[u32] outputIndex:[u32] quantType:QuantType "
        "deviceType:i32=-1"
    ),
    "Primitive": "value_type:u8 value:union",
    "Tensor": (
        "nodeType:i32 dataType:i32 dims:[i32] format:Format refCount:i32 offset:i32 data:[u8] "
        "quantParams:[QuantParam] quantClusters:[f32] name:text enableHuffmanCode:bool "
        "weightQuantCompressType:WeightQuantCompressType externalData:[ExternalData]"
    ),
    "QuantParam": (
        "scale:f64=1.0 zeroPoint:i32 min:f64 max:f64 narrowRange:bool=1 numBits:i32=8 inited:bool varCorr:f32=1.0 "
        "meanCorr:f32 dstDtype:i32=32 roundType:i32=1 multiplier:i32=1"
    ),
    "ExternalData": "checkSum:text location:text offset:i64 length:i64=-1",
    "Vec": "data:[i64]",
    "Vec2D": "data:[Vec]",
    "Activation": "activation_type:ActivationType alpha:f32 min_val:f32 max_val:f32 approximate:bool",
    "ActivationGrad": "activation_type:ActivationType alpha:f32",
    "Adam": "use_locking:bool use_nesterov:bool",
    "AdamWeightDecay": "use_locking:bool",
    "AddFusion": "activation_type:ActivationType",
    "All": "keep_dims:i64",
    "ApplyMomentum": "use_nesterov:bool use_locking:bool gradient_scale:f32",
    "ArgMaxFusion": "axis:i64 top_k:i64=1 keep_dims:bool out_max_value:bool",
    "ArgMinFusion": "axis:i64 top_k:i64 keep_dims:bool out_max_value:bool",
    "AvgPoolFusion": _POOL,
    "AvgPoolGrad": "kernel_size:[i64] strides:[i64] pad_mode:PadMode format:Format",
    "BatchNorm": "epsilon:f32 format:Format is_training:bool",
    "BatchNormGrad": "epsilon:f32 is_training:bool",
    "BatchToSpace": "block_size:[i64] crops:Vec2D",
    "BatchToSpaceND": "block_shape:[i64] crops:Vec2D",
    "BiasAdd": "format:Format",
    "BinaryCrossEntropy": "reduction:Reduction",
    "BinaryCrossEntropyGrad": "reduction:Reduction=1",
    "BroadcastTo": "shape:[i64]",
    "Call": "is_tail_call:bool=1",
    "Clip": "max:f32 min:f32",
    "Concat": "axis:i64",
    "ConstantOfShape": "data_type:i64 value:[f32]",
    "Conv2DBackpropFilterFusion": f"{_WINDOW} {_CONV}",
    "Conv2DBackpropInputFusion": f"{_WINDOW} pad:[i64] {_CONV}",
    "Conv2DFusion": f"{_WINDOW} {_CONV}",
    "Conv2dTransposeFusion": f"{_WINDOW} pad:[i64] {_CONV} output_paddings:[i64]",
    "Crop": "axis:i64 offsets:[i64]",
    "CumSum": "exclusive:bool reverse:bool",
    "DeConv2DGradFilter": (
        "in_channel:i64 out_channel:i64 kernel_size:[i64] pad_mode:PadMode pad_list:[i64] stride:[i64] "
        "dilation:[i64] group:i64 format:Format activation_type:ActivationType"
    ),
    "DepthToSpace": "block_size:i64 format:Format mode:text",
    "DivFusion": "activation_type:ActivationType",
    "Dropout": "keep_prob:f32=0.5",
    "DropoutGrad": "keep_prob:f32",
    "DynamicQuant": (
        "symmetric:bool dst_type:i64=32 activation_channel:bool prefer_axis:i64 transpose:bool prefer_axes:[i32]"
    ),
    "Eltwise": "mode:EltwiseMode",
    "Elu": "alpha:f32",
    "EmbeddingLookupFusion": "max_norm:f32",
    "ExpFusion": "base:f32=-1.0 scale:f32=1.0 shift:f32",
    "Flatten": "axis:i64=1",
    "FormatTranspose": "src_format:Format=1 dst_format:Format=1",
    "FullConnection": "has_bias:bool use_axis:bool axis:i64 activation_type:ActivationType",
    "FusedBatchNorm": "epsilon:f32=0.0001 momentum:f32=0.9 mode:i64",
    "GLU": "axis:i64=-1",
    "GRU": "bidirectional:bool",
    "GroupNormFusion": "num_groups:i64 epsilon:f32=1e-05 affine:bool=1",
    "InstanceNorm": "epsilon:f32",
    "L2NormalizeFusion": "axis:[i64] epsilon:f32 activation_type:ActivationType",
    "LRN": "depth_radius:i64 bias:f32 alpha:f32 beta:f32 norm_region:text",
    "LSTM": f"{_LSTM} proj_size:i64",
    "LSTMGrad": _LSTM,
    "LSTMGradData": _LSTM,
    "LSTMGradWeight": _LSTM,
    "LayerNormFusion": "begin_norm_axis:i64 epsilon:f32=1e-05 elementwise_affine:bool begin_params_axis:i64",
    "LayerNormGrad": "begin_norm_axis:i64 begin_params_axis:i64",
    "LeakyRelu": "negative_slope:f32",
    "LogSoftmax": "axis:i64",
    "LpNormalization": "axis:i64 p:i64",
    "MatMulFusion": "transpose_a:bool transpose_b:bool activation_type:ActivationType",
    "MaxPoolFusion": _POOL,
    "MaxPoolGrad": "kernel_size:[i64] strides:[i64] pad_mode:PadMode format:Format",
    "MaximumGrad": "grad_x:bool grad_y:bool",
    "MinimumGrad": "grad_x:bool grad_y:bool",
    "MulFusion": "activation_type:ActivationType",
    "NLLLoss": "reduction:Reduction",
    "NLLLossGrad": "reduction:Reduction",
    "OneHot": "axis:i64",
    "PReLUFusion": "channel_shared:bool",
    "PadFusion": "paddings:Vec2D padding_mode:PaddingMode constant_value:f32",
    "PartialFusion": "sub_graph_index:i64",
    "PowFusion": "scale:f32=1.0 shift:f32",
    "PowerGrad": "power:f32 scale:f32 shift:f32",
    "QuantDTypeCast": "src_t:i64 dst_t:i64 axis:i64",
    "RandomNormal": "seed:f32 mean:f32 scale:f32",
    "RandomStandardNormal": "seed:i64 seed2:i64",
    "Range": "d_type:i64 start:i64 limit:i64 delta:i64=1",
    "ReduceFusion": "keep_dims:bool mode:ReduceMode reduce_to_end:bool coeff:f32",
    "Resize": (
        "format:Format method:ResizeMethod new_height:i64 new_width:i64 preserve_aspect_ratio:bool "
        "coordinate_transform_mode:CoordinateTransformMode cubic_coeff:f32 exclude_outside:i64 "
        "extrapolation_value:f32 nearest_mode:NearestMode"
    ),
    "ResizeGrad": "method:ResizeMethod align_corners:bool",
    "ReverseSequence": "seq_dim:i64 batch_dim:i64",
    "ReverseV2": "axis:[i64]",
    "SGD": "nesterov:bool dampening:f32 weight_decay:f32",
    "ScaleFusion": "axis:i64 activation_type:ActivationType",
    "ScatterElements": "axis:i64",
    "SliceFusion": "axes:[i64]",
    "SmoothL1Loss": "beta:f32",
    "SmoothL1LossGrad": "beta:f32",
    "Softmax": "axis:[i64]",
    "SpaceToBatch": "block_size:[i64] paddings:Vec2D",
    "SpaceToBatchND": "block_shape:[i64] paddings:Vec2D",
    "SpaceToDepth": "block_size:i64 format:Format",
    "SparseSoftmaxCrossEntropyWithLogits": "is_grad:bool",
    "Split": "output_num:i64 size_splits:[i64] axis:i64",
    "Squeeze": "axis:[i64]",
    "Stack": "axis:i64",
    "StridedSlice": "begin_mask:i64 end_mask:i64 ellipsis_mask:i64 new_axis_mask:i64 shrink_axis_mask:i64",
    "StridedSliceGrad": "begin_mask:i64 end_mask:i64 ellipsis_mask:i64 new_axis_mask:i64 shrink_axis_mask:i64",
    "SubFusion": "activation_type:ActivationType",
    "TileFusion": "dims:[i64]",
    "TopKFusion": "sorted:bool=1 axis:i64 largest:i64",
    "UniformReal": "seed:i64 seed2:i64",
    "Unsqueeze": "axis:[i64]",
    "Unstack": "axis:i64",
}
"""Each table's fields in slot order, as `name:type=default`. An op that is not here has no attribute that we read."""


def dtype_of(code: int) -> np.dtype:
    if code not in DTYPES:
        kind = {12: "a string", 17: "a tensor list"}.get(code, "unknown")
        raise ValueError(f"its data type {code} ({kind}) is not supported")
    return DTYPES[code]
