"""Finding GroupNorm where a source has spelt it as another normalisation between reshapes."""

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Layout
from mstrain.passes.patterns import RESHAPES, Apply, Capture, Match
from mstrain.passes.rules import RuleBuilder, new_node, rewrite, rule

_GROUPED = Apply(RESHAPES, Capture("x")).named("grouped")
_NORM = Apply("GroupNorm", _GROUPED, groups=0, layout=Layout.CHANNELS_FIRST) | Apply("LayerNorm", _GROUPED)


def merge_group_norms(graph: Graph) -> Graph:
    """Normalise the images themselves, so that the layout pass can keep them channels-last.

    Reshape(GroupNorm(Reshape(x, [N, G, -1]), ones, zeros), x.shape)  ->  GroupNorm(x, groups=G)
    """
    return rewrite(graph, [reshaped_group_norm])


@rule(Apply(RESHAPES, _NORM.named("y")))
def reshaped_group_norm(builder: RuleBuilder, match: Match) -> Node | None:
    norm, shape, grouped = builder.producers[match["y"]], builder.shape(match["x"]), builder.shape(match["grouped"])
    if norm.op == "LayerNorm" and (len(grouped) < 4 or norm.attrs.get("axis", -1) % len(grouped) != 2):
        return None
    for name, neutral in zip(norm.inputs[1:], (1, 0)):
        if name and ((values := builder.source.constant(name)) is None or (values != neutral).any()):
            return None
    if len(shape) < 3 or builder.shape(builder.root.output(0)) != shape or not builder.has_one_reader(match["y"]):
        return None
    batch, groups = grouped[:2]
    if batch != shape[0] or not isinstance(groups, int) or not groups or shape[1] % groups != 0:
        return None
    attrs = {"groups": groups, "epsilon": norm.attrs["epsilon"], "layout": Layout.CHANNELS_FIRST}
    return new_node("GroupNorm", match["x"], "", "", **attrs).replace(name=norm.name)
