"""Finding the layers that JAX spells as arithmetic.

The rules of `passes.recognize` serve every reader. Those here would change the roles of a file's tensors, or how it
trains. A jaxpr has no layers of its own, so it has no such promise to keep.
"""

from collections.abc import Set

from mstrain.formats.jaxpr.recognition.batch_norms import batch_norms
from mstrain.formats.jaxpr.recognition.dropout import Dropouts, merged_dropout
from mstrain.formats.jaxpr.recognition.vectors import scales_and_biases
from mstrain.graph import Graph, Node
from mstrain.passes.analysis.sizes import Sizes
from mstrain.passes.groups import reshaped_group_norm
from mstrain.passes.patterns import Apply, Capture, Match
from mstrain.passes.recognize.activations import ALL_KINDS, activations, exp_of_log_sigmoid, guarded_softplus
from mstrain.passes.recognize.norms import group_norm, layer_norm, transposed_layer_norm
from mstrain.passes.recognize.reductions import guarded_mean, mean, mean_of_means, softmax
from mstrain.passes.rules import RuleBuilder, rewrite, rule


def with_layers(graph: Graph, sizes: Sizes, on_data: Set[str]) -> Graph:
    """`graph` with whole ops, and without dead nodes. Its variables are the function's parameters.

    Args:
        on_data: The values that depend on the model's inputs.
    """
    # A BatchNorm's moving averages are usually results that the function drops.
    unread = [name for name in graph.producers if not graph.readers(name)]
    whole = rewrite(
        graph.replace(outputs=(*graph.outputs, *unread)), [mean, guarded_mean], [mean_of_means], sizes=sizes
    )
    norms = [batch_norms(whole, on_data), layer_norm, group_norm, transposed_layer_norm]
    dropouts = Dropouts()
    layers = [softmax, *norms, *dropouts.rules, activations(ALL_KINDS), guarded_softplus, exp_of_log_sigmoid]
    merges = [merged_dropout, reshaped_group_norm, _merged_reshapes, scales_and_biases(on_data)]
    live = whole.replace(outputs=graph.outputs, nodes=whole.cut(graph.outputs).nodes)
    return dropouts.with_noise(rewrite(live, layers, merges, sizes=sizes).pruned())


@rule(Apply("Reshape", Apply(("Reshape", "Squeeze"), Capture("x"))))
def _merged_reshapes(builder: RuleBuilder, match: Match) -> Node | str:
    """The reader merges those that it sees, but a Div that is now part of a mean may have stood between two."""
    is_restored = builder.shape(match["x"]) == builder.shape(builder.root.output(0))
    return match["x"] if is_restored else builder.root.replace(inputs=(match["x"],))
