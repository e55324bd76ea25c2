"""Small `.ms` files written record by record, without the writer."""

import numpy as np

from mstrain.formats.ms import schema, wire


class File:
    """Tensors are known by their index."""

    def __init__(self):
        self.tensors, self.nodes, self.inputs = [], [], []

    def tensor(self, name="", dtype=np.float32, **fields):
        code = schema.DTYPE_CODES[np.dtype(dtype)]
        self.tensors.append({"name": name or f"t{len(self.tensors)}", "dataType": code, "format": "NHWC", **fields})
        return len(self.tensors) - 1

    def input(self, shape, dtype=np.float32, name="", **fields):
        self.inputs.append(self.tensor(name, dtype, dims=shape, nodeType=2, **fields))
        return self.inputs[-1]

    def constant(self, values, name="", **fields):
        array = np.asarray(values)
        array = array.astype({"int64": np.int32, "float64": np.float32}.get(array.dtype.name, array.dtype))
        return self.tensor(name, array.dtype, **{"dims": array.shape, "data": array.tobytes(), **fields})

    def node(self, op, /, *inputs, count=1, name="", dtype=np.float32, **fields):
        """Inputs that are not a tensor's index become constants."""
        indices = [index if type(index) is int else self.constant(index) for index in inputs]
        outputs = [self.tensor(dtype=dtype, nodeType=2) for _ in range(count)]
        primitive = {"value_type": schema.PRIMITIVES.index(op), "value": fields}
        name = name or f"{op}{len(self.nodes)}"
        self.nodes.append({"name": name, "primitive": primitive, "inputIndex": indices, "outputIndex": outputs})
        return outputs[0] if count == 1 else outputs

    def subgraph(self, inputs, outputs, nodes):
        used = {index for i in nodes for side in ("inputIndex", "outputIndex") for index in self.nodes[i][side]}
        return {
            "name": f"subgraph{nodes[0] if nodes else ''}",
            "inputIndices": inputs,
            "outputIndices": outputs,
            "nodeIndices": list(nodes),
            "tensorIndices": sorted(used.union(inputs)),
        }

    def bytes(self, *outputs, **fields):
        model = {
            "version": "MindSpore Lite 2.0.0",
            "fmkType": 3,
            "inputIndex": self.inputs,
            "outputIndex": outputs,
            "nodes": self.nodes,
            "allTensors": self.tensors,
            "subGraph": [self.subgraph(self.inputs, outputs, range(len(self.nodes)))],
        }
        return bytes(wire.encode(model | fields))


def primitives(data):
    """The ops of a file's nodes."""
    return [wire.primitive_name(node["primitive"]["value_type"]) for node in wire.decode(data)["nodes"]]
