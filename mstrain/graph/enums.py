"""The closed sets of values that attributes take. `checks.member` converts text to them."""

from enum import StrEnum, auto


class Activation(StrEnum):
    RELU = auto()
    RELU6 = auto()
    LEAKY_RELU = auto()
    SIGMOID = auto()
    TANH = auto()
    ELU = auto()
    SELU = auto()
    GELU = auto()
    GELU_TANH = auto()
    SWISH = auto()
    HARD_SIGMOID = auto()
    HARD_SWISH = auto()
    SOFTPLUS = auto()
    SOFTSIGN = auto()
    THRESHOLDED_RELU = auto()


class Layout(StrEnum):
    """Where an image keeps its channels: [N, C, *space] or [N, *space, C]."""

    CHANNELS_FIRST = auto()
    CHANNELS_LAST = auto()


class FilterLayout(StrEnum):
    """The order of a filter's Output channels, Input channels and Space axes."""

    OIS = auto()  # ONNX, Core ML
    OSI = auto()  # MindSpore Lite
    SIO = auto()  # op definitions and kernels


class Padding(StrEnum):
    """Pads that follow from the input's size; an odd one goes after (SAME) or before (SAME_LOWER)."""

    VALID = auto()
    SAME = auto()
    SAME_LOWER = auto()


class Rounding(StrEnum):
    """Whether a pool has a last window that overhangs. CEIL drops one that starts in the padding; CEIL_ALL keeps it."""

    FLOOR = auto()
    CEIL = auto()
    CEIL_ALL = auto()


class PadMode(StrEnum):
    CONSTANT = auto()
    REFLECT = auto()
    SYMMETRIC = auto()
    EDGE = auto()
    WRAP = auto()


class Reduction(StrEnum):
    SUM = auto()
    MEAN = auto()
    MAX = auto()
    MIN = auto()
    PROD = auto()
    ALL = auto()
    ANY = auto()
