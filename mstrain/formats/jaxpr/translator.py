"""Walking a jaxpr: its equations, calls, custom derivatives and control flow."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.derivatives import backward_of, has_rule_from_jax
from mstrain.formats.jaxpr.emitter import BOOL, UNSUPPORTED, JaxprBuilder, TracedValue, UnsupportedError
from mstrain.formats.jaxpr.lowerings import LOWERINGS, Equation
from mstrain.formats.jaxpr.recognition import with_layers
from mstrain.graph import Graph, Node, TensorSpec, narrow_dtype
from mstrain.graph.symbolic import SymbolicType
from mstrain.ops.formulas import CALLS, body_of
from mstrain.ops.random import Distribution
from mstrain.passes.analysis.sizes import Sizes

Body = Callable[["Translator", list[TracedValue]], Sequence[TracedValue]]

_RANDOM = (
    "random numbers serve only as dropout masks, or as normal or uniform noise with a row for each example; "
    "trace the model in its deterministic mode"
)


class Translator(JaxprBuilder):
    """A builder that takes whole jaxprs."""

    def __init__(self, taken: Sequence[str] = (), *, trains: bool = True) -> None:
        """Without `trains` the graph is never differentiated, so custom derivatives do not matter in it."""
        super().__init__(taken)
        self._trains = trains
        self._closed_over: dict[int, tuple[Any, TracedValue]] = {}

    def call(self, function: ClosedJaxpr | Jaxpr, arguments: Sequence[TracedValue]) -> list[TracedValue]:
        """Append what `function` computes from `arguments`, and return its results."""
        jaxpr, consts = (function.jaxpr, function.consts) if isinstance(function, ClosedJaxpr) else (function, [])
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {var: self._closure(const, var) for var, const in zip(jaxpr.constvars, consts, strict=True)}

        def read(atom: Any) -> TracedValue:
            return self._stored(atom.val, atom) if isinstance(atom, Literal) else values[atom]

        outer = self.layer
        for eqn in jaxpr.eqns:
            self.layer = "/".join(filter(None, (outer, str(eqn.source_info.name_stack))))
            values.update(
                zip(eqn.outvars, self._equation(jaxpr, eqn, [read(atom) for atom in eqn.invars]), strict=True)
            )
        self.layer = outer
        return [read(atom) for atom in jaxpr.outvars]

    def finish(self, inputs: Sequence[TensorSpec], outputs: Sequence[TracedValue]) -> Graph:
        graph = self._with_layers(self.nodes, self.values, [x.name for x in outputs])
        return graph.replace(inputs=tuple(inputs), variables=frozenset())

    def _with_layers(self, nodes: Sequence[Node], names: Collection[str], outputs: Sequence[str]) -> Graph:
        """The graph of `nodes`, whose values are among `names`, with whole ops for their arithmetic."""
        sizes = Sizes()
        tensors = {name: self.tensors[name] for name in names if name in self.tensors}
        for x in (self.values[name] for name in names if name not in tensors):
            # The analysis follows the contents of the integers and scalars that are computed from the batch size.
            if x.name in self.on_data or x.name not in self.producers or (x.shape and x.dtype.kind == "f"):
                sizes[x.name] = SymbolicType(dims.symbolic(x.shape), x.dtype)
        graph = Graph(tuple(nodes), (), tuple(outputs), tensors, frozenset(tensors.keys() - self.constants))
        return with_layers(graph, sizes, self.on_data)

    def _closure(self, const: Any, var: Any) -> TracedValue:
        if id(const) not in self._closed_over:
            self._closed_over[id(const)] = const, self._stored(const, var)
        return self._closed_over[id(const)][1]

    def _stored(self, const: Any, atom: Any) -> TracedValue:
        if is_key(atom.aval):
            return self._key(_kind(atom))
        if isinstance(const, jax.core.Tracer) or not _is_real(atom):
            return self._unsupported(f"a constant of type {atom.aval}", [], [_kind(atom)])[0]
        return self.literal(np.array(const, atom.aval.dtype))

    def _key(self, kind: TracedValue) -> TracedValue:
        """Zeros in the place of random keys, which loops may carry. Dropout nodes draw from the training step's key."""
        return self.expand(self.literal(0, kind.dtype), kind.shape)

    def _unsupported(
        self, reason: str, operands: Sequence[TracedValue], results: Sequence[TracedValue]
    ) -> list[TracedValue]:
        return self.emit_many(UNSUPPORTED, operands, results, reason=reason)

    def _equation(self, jaxpr: Jaxpr, eqn: JaxprEqn, operands: list[TracedValue]) -> Sequence[TracedValue]:
        name = eqn.primitive.name
        eq = Equation(name, eqn.params, [_kind(var) for var in eqn.outvars])
        control = {"cond": self._cond, "while": self._while, "scan": self._scan}
        try:
            if self._trains and self._is_uniform_draw(eq, operands):
                # A Dropout of these ones takes its place, if it is a mask.
                ones = self.expand(self.literal(1, eq.dtype), eq.shape)
                reason = self._at_place("uniform", _RANDOM)
                return self.emit_many(UNSUPPORTED, [ones], eq.results, reason=reason, uniform=_has_examples(eq))
            if self._trains and eq.params.get("name") in ("_normal", "_uniform") and _has_examples(eq):
                return [self._noise(eq, operands)]
            if name in CALLS:
                return self.call(eqn.params[CALLS[name]], operands)
            if name in control:
                return control[name](eq, operands)
            if name in ("custom_jvp_call", "custom_vjp_call"):
                return self._custom_derivative(jaxpr, eqn, eq, operands)
            if eqn.outvars and all(is_key(var.aval) for var in eqn.outvars):
                return [self._key(result) for result in eq.results]
            if name == "random_unwrap":
                raise UnsupportedError(f"{_RANDOM}, or if a loop carries the key, make it with jax.random.key")
            if name.startswith(("random_", "threefry", "rng_")):
                raise UnsupportedError(_RANDOM)
            if name == "psum":
                raise UnsupportedError(
                    "sums over a named axis have no op; trace a BatchNorm that has one in inference mode"
                )
            if name not in LOWERINGS or not all(map(_is_real, (*eqn.invars, *eqn.outvars))):
                raise UnsupportedError("it has no op" + (" for these types" if name in LOWERINGS else ""))
            results = LOWERINGS[name](self, eq, *operands)
            return [results] if isinstance(results, TracedValue) else results
        except UnsupportedError as error:
            return self._unsupported(self._at_place(name, str(error)), operands, eq.results)

    def _at_place(self, primitive: str, reason: str) -> str:
        return f"{primitive} in {self.layer}: {reason}" if self.layer else f"{primitive}: {reason}"

    def _noise(self, eq: Equation, operands: Sequence[TracedValue]) -> TracedValue:
        """`jax.random.normal`, or `jax.random.uniform` between its last two operands."""
        kind = Distribution(eq.params["name"].removeprefix("_"))
        (drawn,) = self.emit_many("Random", [self.expand(self.literal(0, eq.dtype), eq.shape)], eq.results, kind=kind)
        if kind == Distribution.NORMAL:
            return drawn
        low, high = (self.cast(bound, eq.dtype) for bound in operands[-2:])
        return self.elementwise("Add", self.elementwise("Mul", drawn, self.elementwise("Sub", high, low)), low)

    def _is_uniform_draw(self, eq: Equation, operands: Sequence[TracedValue]) -> bool:
        """Whether it is `jax.random.uniform` from 0 to 1, on which `bernoulli` is built too."""
        return eq.params.get("name") == "_uniform" and [self.scalar(x) for x in operands[1:]] == [0, 1]

    def _control(
        self,
        op: str,
        operands: list[TracedValue],
        inner: list[TracedValue],
        eq: Equation,
        bodies: dict[str, Body],
        **attrs: Any,
    ) -> list[TracedValue]:
        """A node with a subgraph for each of `bodies`, which sees its inputs as `inner`."""
        extra = self._holder_for(inner)
        graphs = {key: self._subgraph(body, inner, extra) for key, body in bodies.items()}
        # Keys of `jax.random.PRNGKey` are plain integers, which only the random numbers that Dropout replaces have read.
        given = operands + extra
        for position in range(attrs.get("carried", 0) - len(inner + extra), 0):
            is_read = (graph.input_names[position] in graph.ancestors(graph.outputs) for graph in graphs.values())
            if given[position].dtype == np.uint32 and not any(is_read):
                given[position] = self._key(given[position])
        return self.emit_many(op, given, eq.results, **graphs, **attrs)

    def _holder_for(self, inputs: list[TracedValue]) -> list[TracedValue]:
        """One more operand, from which a subgraph can tell the batch size, if it has none."""
        has_batch = any(dims.is_batch(dim) for x in inputs for dim in x.shape)
        return [self.batch_holder] if self.batch_holder and not has_batch else []

    def _subgraph(
        self, body: Body, inputs: list[TracedValue], extra: list[TracedValue], *, trains: bool = True
    ) -> Graph:
        inner = Translator(trains=trains and self._trains)
        given = [
            inner.input(inner.fresh("operand"), x.shape, x.dtype, data=not x.name or x.name in self.on_data)
            for x in inputs + extra
        ]
        specs = [TensorSpec(x.name, dims.declared(x.shape), x.dtype) for x in given]
        return inner.finish(specs, body(inner, given[: len(inputs)]))

    def _cond(self, eq: Equation, operands: list[TracedValue], first: int = 0) -> list[TracedValue]:
        index, *arguments = operands
        branch, *others = eq.params["branches"][first:]
        if not others:
            return self.call(branch, arguments)
        # A last branch needs no index to choose it.
        inner = operands if len(others) > 1 else arguments
        bodies: dict[str, Body] = {
            "then_branch": lambda builder, values: builder.call(branch, values[len(inner) - len(arguments) :]),
            "else_branch": lambda builder, values: (
                builder._cond(eq, values, first + 1) if others[1:] else builder.call(others[0], values)
            ),
        }
        return self._control("If", [self.elementwise("Equal", index, first, to=BOOL), *inner], inner, eq, bodies)

    def _while(self, eq: Equation, operands: list[TracedValue]) -> list[TracedValue]:
        carried, own = len(eq.results), eq.params["cond_nconsts"]
        fixed, state = operands[: len(operands) - carried], operands[len(operands) - carried :]
        bodies: dict[str, Body] = {
            "condition": lambda builder, xs: builder.call(
                eq.params["cond_jaxpr"], xs[carried : carried + own] + xs[:carried]
            ),
            "body": lambda builder, xs: builder.call(eq.params["body_jaxpr"], xs[carried + own :] + xs[:carried]),
        }
        if eq.params["cond_jaxpr"].out_avals[0].shape:
            return self._masked_while(eq, state, fixed, bodies)
        return self._control("While", state + fixed, _as_data(state) + fixed, eq, bodies, carried=carried)

    def _masked_while(
        self, eq: Equation, state: list[TracedValue], fixed: list[TracedValue], bodies: dict[str, Body]
    ) -> list[TracedValue]:
        """A loop under `vmap`: it runs while any example's condition holds, and changes only those examples."""

        def condition(builder: Translator, values: list[TracedValue]) -> list[TracedValue]:
            return [builder.emit("Reduce", bodies["condition"](builder, values), (), kind="any")]

        def body(builder: Translator, values: list[TracedValue]) -> list[TracedValue]:
            (running,) = bodies["condition"](builder, values)
            return [
                builder.elementwise(
                    "Where", builder.reshape(running, running.shape + (1,) * (old.ndim - running.ndim)), new, old
                )
                for new, old in zip(bodies["body"](builder, values), values)
            ]

        masked: dict[str, Body] = {"condition": condition, "body": body}
        return self._control("While", state + fixed, _as_data(state) + fixed, eq, masked, carried=len(state))

    def _scan(self, eq: Equation, operands: list[TracedValue]) -> list[TracedValue]:
        step = eq.params["jaxpr"]
        # What is walked over or stacked has one more axis outside the body than inside.
        carried = sum(x.ndim == aval.ndim for x, aval in zip(eq.results, step.out_avals))
        sequences = sum(x.ndim != aval.ndim for x, aval in zip(operands, step.in_avals))
        fixed = operands[: len(operands) - carried - sequences]
        moving = operands[len(fixed) :]
        inner = _as_data(moving[:carried]) + [x._replace(shape=x.shape[1:]) for x in moving[carried:]] + fixed
        bodies: dict[str, Body] = {
            "body": lambda builder, xs: builder.call(step, xs[len(moving) :] + xs[: len(moving)])
        }
        length = None if sequences else self.number(eq.params["length"])
        attrs = {"carried": carried, "sequences": sequences, "length": length, "reverse": eq.params["reverse"]}
        return self._control("Scan", moving + fixed, inner, eq, bodies, **attrs)

    def _custom_derivative(
        self, jaxpr: Jaxpr, eqn: JaxprEqn, eq: Equation, operands: list[TracedValue]
    ) -> list[TracedValue]:
        function = body_of(eqn)
        if has_rule_from_jax(eqn):
            start, results = len(self.nodes), self.call(function, operands)
            nodes, y = self.nodes[start:], results[0].name
            names = {name for node in nodes for name in (*node.reads, *node.outputs)}
            last = self._with_layers(nodes, names, [y]).producers.get(y)
            if last and last.op in ("Activation", "Softmax", "LogSoftmax"):
                return results
            # JAX 0.12 gives it a rule. It has no kink, so its body has the same derivative.
            if function.jaxpr.debug_info.func_name == "_logsumexp_impl":
                return results
        first = eqn.params["num_consts"]
        wrt = tuple(
            i for i, x in enumerate(operands) if i >= first and x.dtype.kind == "f" and x.name not in self.constants
        )
        floats = [y for y in eq.results if y.dtype.kind == "f"]
        if not (self._trains and wrt and floats):
            return self.call(function, operands)
        extra, backward = self._holder_for(operands), backward_of(jaxpr, eqn, wrt)
        graphs = {
            key: self._subgraph(functools.partial(_called, called), inputs, extra, trains=False)
            for key, called, inputs in (
                ("forward", function, operands),
                ("backward", backward, _as_data(floats) + operands),
            )
        }
        return self.emit_many("CustomDerivative", operands + extra, eq.results, wrt=wrt, **graphs)


def _called(function: ClosedJaxpr, builder: Translator, arguments: list[TracedValue]) -> list[TracedValue]:
    return builder.call(function, arguments)


def _as_data(values: Sequence[TracedValue]) -> list[TracedValue]:
    """Nameless stand-ins for a subgraph's inputs that depend on the data, or may come to."""
    return [x._replace(name="") for x in values]


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_real(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and narrow_dtype(dtype).kind in "biuf"


def _has_examples(eq: Equation) -> bool:
    """Other numbers from a key that the function closes over may be meant as a fixed table, and are refused."""
    return not all(isinstance(size, int) for size in eq.shape)


def _kind(atom: Any) -> TracedValue:
    dtype = narrow_dtype(atom.aval.dtype) if _is_real(atom) else np.dtype(np.uint32)
    return TracedValue("", dims.normalized(getattr(atom.aval, "shape", ())), dtype)
