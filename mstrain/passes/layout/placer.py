"""Choosing the order of axes in which each node runs."""

from collections import defaultdict

from mstrain import checks
from mstrain.graph import Graph, Node
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.windows import Ints, inverse, permuted
from mstrain.ops import OPS
from mstrain.ops.shapes import transpose_perm
from mstrain.passes.layout.placements import Placement, movable_inputs, moved, pinned, working_rank
from mstrain.passes.layout.views import Transposed, ViewRewriter, axis_groups, moves_elements, plain


def to_layout(graph: Graph, layout: str = Layout.CHANNELS_LAST, filter_layout: str = FilterLayout.SIO) -> Graph:
    """Make every op of a specialised graph that has images or filters take them in the given layouts.

        Conv[NCHW] -> Relu -> Concat(axis=1) -> Conv[NCHW]
        Transpose -> Conv[NHWC] -> Relu -> Concat(axis=3) -> Conv[NHWC] -> Transpose

    A Transpose is put off until a reader needs it, so neighbours cancel or merge and equal ones are shared. Ops that
    can work in any order of axes take the one that moves the fewest elements; a dropout mask is drawn in that order.
    Constants are transposed here and now. Inputs, results and variables keep their names and layouts, any other value
    that keeps its name keeps its layout, and subgraphs stay as they are.
    """
    layouts = checks.member("layout", layout, Layout), checks.member("filter_layout", filter_layout, FilterLayout)
    placer = _Placer(graph, *layouts)
    for node in graph.nodes:
        placer.place(node)
    return placer.finish_named()


class _Placer(ViewRewriter):
    def __init__(self, source: Graph, layout: str, filter_layout: str) -> None:
        super().__init__(source)
        self._layouts = layout, filter_layout
        self._wanted: dict[str, tuple[Ints, int]] = {}
        self._movable = {node: movable_inputs(node, source.types) for node in source.nodes}
        self._find_wanted_orders()

    def _find_wanted_orders(self) -> None:
        """For each value whose readers agree on an order, note that order and how many want it."""
        types = self.source.types
        requests: dict[str, list[Ints]] = defaultdict(list)

        def settle(name: str) -> None:
            if len(set(requests[name])) == 1:
                self._wanted[name] = requests[name][0], len(requests[name])

        for name in self.source.results:
            requests[name].append(plain(types[name].ndim))
        for node in reversed(self.source.nodes):
            for name in node.outputs:
                settle(name)
            for name, order in dict.fromkeys(self._requests(node)):
                if name and len(order) == types[name].ndim:
                    requests[name].append(order)
        for name in (*self.source.input_names, *self.source.variables):
            settle(name)

    def _requests(self, node: Node) -> list[tuple[str, Ints]]:
        after = [self._wanted[name][0] for name in node.outputs if name in self._wanted]
        if node.op == "Transpose":
            return [(node.inputs[0], permuted(self._perm(node), order)) for order in after]
        if OPS[node.op].reshapes or node.op == "AllFinite":
            return []
        if positions := self._movable[node]:
            return [(node.inputs[position], order) for position in positions for order in after]
        return list(zip(node.inputs, pinned(node, self.source.types, *self._layouts).inputs))

    def _perm(self, node: Node) -> Ints:
        return transpose_perm(node.attrs, self.source.types[node.inputs[0]].ndim)

    def place(self, node: Node) -> None:
        types = self.source.types
        if node.op == "Transpose":
            base, order = self.view(node.inputs[0])
            self.views[node.outputs[0]] = Transposed(base, permuted(inverse(self._perm(node)), order))
        elif node.op == "AllFinite":
            self.keep(node.replace(inputs=tuple(self.view(name).base for name in node.inputs)))
        elif OPS[node.op].reshapes and types[node.inputs[0]].size:
            self._reshape(node)
        elif positions := self._movable[node]:
            self._apply(node, moved(node, types, positions, self._best_order(node, positions)))
        else:
            self._apply(node, pinned(node, types, *self._layouts))

    def _apply(self, node: Node, placement: Placement) -> None:
        inputs = tuple(name and self.arranged(name, order) for name, order in zip(node.inputs, placement.inputs))
        self.emit(node.replace(inputs=inputs, attrs=placement.attrs), placement.outputs)

    def _best_order(self, node: Node, positions: Ints) -> Ints:
        rank = working_rank(node, self.source.types, positions)
        names = dict.fromkeys(node.inputs[position] for position in positions)
        held = [view.order for view in map(self.view, names) if not self.is_constant(view.base)]
        wanted = {name: self._wanted[name][0] for name in node.outputs if name in self._wanted}
        # A tie goes to an operand that has been moved already: the rest of its chain is in that order too.
        candidates = [*sorted(held, key=lambda order: order == plain(rank)), *wanted.values(), plain(rank)]

        def cost(order: Ints) -> tuple[float, float]:
            elements = nodes = 0.0
            for name in names:
                request, readers = self._wanted.get(name, ((), 1))
                size, count = self.cost(name, order)
                elements += size / (readers if request == order else 1)
                nodes += count
            for name, request in wanted.items():
                kind = self.source.types[name]
                if len(request) == rank and request != order:
                    perm = permuted(inverse(order), request)
                    elements += kind.size * moves_elements(permuted(kind.shape, order), perm)
                    nodes += 1
            return elements, nodes

        return min(dict.fromkeys(order for order in candidates if len(order) == rank), key=cost)

    def _reshape(self, node: Node) -> None:
        """Reshape in the order that the operand is held in, if the axes that merge are neighbours there."""
        name, output = node.inputs[0], node.outputs[0]
        before, after = self.source.types[name].shape, self.source.types[output].shape
        base, order = self.view(name)
        places = {axis: place for place, axis in enumerate(axis for axis in order if before[axis] != 1)}
        groups = axis_groups(before, after)
        spans = [[places[axis] for axis in taken] for taken, _ in groups]
        if all(max(span) - min(span) < len(span) for span in spans):
            groups.sort(key=lambda group: places[group[0][0]])
        needed = _with_unit_axes(before, [axis for taken, _ in groups for axis in taken])
        result = _with_unit_axes(after, [axis for _, given in groups for axis in given])
        if self.is_constant(base) or moves_elements(permuted(before, order), permuted(inverse(order), needed)):
            base, order = self.arranged(name, needed), needed
        if (order, result) == (plain(len(before)), plain(len(after))):
            self.keep(node.replace(inputs=(base,)))
        else:
            self.emit(Node("Reshape", (base,), (output,), {"shape": permuted(after, result)}, node.name), [result])


def _with_unit_axes(shape: Ints, long_axes: list[int]) -> Ints:
    """An order that has `long_axes` in turn, and every axis of size 1 where it was."""
    remaining = iter(long_axes)
    return tuple(axis if size == 1 else next(remaining) for axis, size in enumerate(shape))
