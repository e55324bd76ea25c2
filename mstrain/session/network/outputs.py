"""What the outputs of a model file mean."""

from mstrain.formats.model_file import ModelFile
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs import OutputMeaning, StatedOutput, find_meaning


def float_outputs(file: ModelFile) -> list[int]:
    """The positions of the outputs that can have a gradient, which a classifier's label has not."""
    return [position for position, spec in enumerate(file.outputs) if spec.dtype.kind not in "biu"]


def output_meaning(file: ModelFile, position: int | None = None) -> OutputMeaning:
    """The meaning of an output; by default, of the first that holds floats."""
    if position is None:
        position = next(iter(float_outputs(file)), 0)
    name = file.graph.outputs[position]
    return find_meaning(GraphContext(file.graph), name, file.stated_outputs.get(name))


def describe_output(file: ModelFile, position: int) -> str:
    """A phrase for a summary: what a float output holds, and what of that a user has set."""
    if position not in float_outputs(file):
        return ""
    activation, class_axis = file.stated_outputs.get(file.graph.outputs[position], StatedOutput())
    options = [name for name, value in (("from_logits", activation), ("class_axis", class_axis)) if value is not None]
    meaning, shape = output_meaning(file, position), file.outputs[position].shape
    if meaning.class_axes and shape:
        axes = tuple(axis % len(shape) for axis in meaning.class_axes)
        meaning = meaning._replace(class_axes=tuple(axis for axis in axes if shape[axis] != 1) or axes[-1:])
    return str(meaning) + (f" (set by {' and '.join(options)})" if options else "")


def class_axis_of(file: ModelFile) -> int | None:
    """The one axis on which the first float output may have its classes, counted from 0."""
    position = next(iter(float_outputs(file)), 0)
    shape = GraphContext(file.graph).sizes[file.graph.outputs[position]].dims
    named = output_meaning(file, position).class_axes
    if shape is None or len(shape) < 2:
        return None
    axes = list(range(1, len(shape))) if named is None else [axis % len(shape) for axis in named]
    axes = [axis for axis in axes if shape[axis] != 1] or axes[-1:]
    return axes[0] if len(axes) == 1 else None
