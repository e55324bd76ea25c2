"""Dropping what only says how to differentiate."""

from mstrain.graph import Builder, Graph, Node


def forward_only(graph: Graph) -> Graph:
    """The graph as read for inference formats, in its subgraphs too.

    CustomDerivative(x, forward=f)  ->  f(x)
    StopGradient(x)                 ->  Identity(x)
    Gather(x, ids, padding_row=0)   ->  Gather(x, ids)
    """
    builder = Builder.rewriting(graph)
    for node in graph.nodes:
        if node.op == "CustomDerivative":
            results = builder.inline(forward_only(node.attrs["forward"]), node.inputs)
            builder.nodes.extend(Node("Identity", (x,), (name,)) for x, name in zip(results, node.outputs) if name)
        elif node.op == "StopGradient":
            builder.append(node.replace(op="Identity"))
        elif node.op == "Gather":
            builder.append(node.replace(attrs={key: x for key, x in node.attrs.items() if key != "padding_row"}))
        else:
            inner = {key: forward_only(value) for key, value in node.attrs.items() if isinstance(value, Graph)}
            builder.append(node.replace(attrs={**node.attrs, **inner}) if inner else node)
    return graph.replace(nodes=tuple(builder.nodes), tensors=builder.tensors, types={})
