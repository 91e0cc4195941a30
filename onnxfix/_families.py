"""Operators that several parts of onnxfix treat alike."""

from __future__ import annotations


def family(names: str) -> tuple[str, ...]:
    return tuple(names.split())


UNARY = family("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf
    Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    Expm1 Log1p
    Clip CastLike RegexFullMatch Identity Dropout RandomNormalLike RandomUniformLike Bernoulli""")
BROADCASTING = family("""Add Sub Mul Div Pow Mod And Or Xor Equal Less Greater LessOrEqual
    GreaterOrEqual Min Max Sum Mean PRelu Where BitShift BitwiseAnd BitwiseOr BitwiseXor
    StringConcat""")
SUMS = family("ReduceSum ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp")
REDUCTIONS = (*SUMS, "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
LENGTHENING = ("Concat", "Tile")  # along the rows, they put all of one piece before the next
REGROUPING = ("Reshape", "Flatten")  # the source says anew where the rows lie
VIEWS = (*REGROUPING, "Squeeze", "Unsqueeze")
# The elements of every input of a mixer reach its output; of a carrier, those of the first input.
MIXERS = frozenset((*BROADCASTING, "Concat"))
CARRIERS = frozenset((*UNARY, *VIEWS, *family("Transpose Expand Tile Slice Split Gather Pad")))
RANDOM = family("""RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli
    Multinomial""")
# These derive one scale from the whole tensor, and so from all its rows.
DYNAMIC_QUANTIZERS = family("DynamicQuantizeLinear DynamicQuantizeMatMul DynamicQuantizeLSTM")
RECURRENT = family("LSTM GRU RNN DynamicQuantizeLSTM")  # steps and states have the batch second
LAYERS = (*family("Conv ConvTranspose MatMul Gemm"), *RECURRENT)  # they multiply by weights
