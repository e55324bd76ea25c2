"""BatchNorm's arithmetic on one float a channel. The passes over the tensor are steps (see `steps`)."""

from collections.abc import Callable, Sequence

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

Formula = Callable[..., Sequence[Vector]]


def _per_channel(target: Target, name: str, arrays: Sequence[Tensor], results: int, formula: Formula) -> list[Tensor]:
    """Apply `formula(code, *vectors)` across arrays of one size."""
    k, size = Kernel(name, target), arrays[0].size
    inputs, outputs = [k.input(array) for array in arrays], [k.output((size,)) for _ in range(results)]

    @k.phase()
    def _(c: Code, task: Int) -> None:
        channels = c.parameter(size)
        with c.loop(0, channels, c.width) as start:
            values = formula(c, *(c.load(c[buffer] + start, channels - start) for buffer in inputs))
            for buffer, value in zip(outputs, values, strict=True):
                c.store_up_to(c[buffer] + start, value, channels - start)

    return k.run()


def coefficients(
    target: Target, scale: Tensor, offset: Tensor, mean: Tensor, var: Tensor, epsilon: float
) -> list[Tensor]:
    """Return a and b for which the normalised, scaled and offset x is `x * a + b`."""

    def formula(c: Code, scale: Vector, offset: Vector, mean: Vector, var: Vector) -> list[Vector]:
        gain = scale / c.math("sqrt", var + epsilon)
        return [gain, c.fma(-mean, gain, offset)]

    return _per_channel(target, "norm_coefficients", (scale, offset, mean, var), 2, formula)


def moved_statistics(target: Target, *statistics: Tensor, momentum: float, count: int) -> list[Tensor]:
    """Move the running mean and variance toward the batch's; `statistics` are those four.

    The batch's variance is unbiased for `count` values; 1 leaves it as it is.
    """

    def formula(c: Code, old_mean: Vector, old_var: Vector, mean: Vector, var: Vector) -> list[Vector]:
        estimate = var * (c.to_float(c.parameter(count)) / c.to_float(c.parameter(max(count - 1, 1))))
        return [old * (1 - momentum) + new * momentum for old, new in ((old_mean, mean), (old_var, estimate))]

    return _per_channel(target, "moved_statistics", statistics, 2, formula)


def gradient_coefficients(target: Target, *values: Tensor, epsilon: float, count: int) -> list[Tensor]:
    """Return the gradient of the scale, then a, b and c for which the input's gradient is `dy * a + b + x * c`.

    `values` are the sums over `count` rows of dy and of dy * (x - mean), then the scale, mean and variance.
    """

    def formula(c: Code, total: Vector, centred: Vector, scale: Vector, mean: Vector, var: Vector) -> list[Vector]:
        root, rows = c.math("sqrt", var + epsilon), c.to_float(c.parameter(count))
        gain, scale_gradient = scale / root, centred / root
        slope = -(gain * scale_gradient / (root * rows))
        return [scale_gradient, gain, -c.fma(slope, mean, gain * total / rows), slope]

    return _per_channel(target, "norm_gradient_coefficients", values, 4, formula)
