"""The table of the passes that turn a model's graph into a step, in their order.

It imports all the kernels, which a hit in the compile cache does not need, so its users import it when they call it.
"""

from mstrain import kernels
from mstrain.graph import Graph
from mstrain.graph.windows import inverse
from mstrain.passes.dense import merge_dense_layers
from mstrain.passes.differentiate import differentiate
from mstrain.passes.draws import with_draws
from mstrain.passes.driver import Observer, Pass, run_passes
from mstrain.passes.fold_batch_norm import fold_batch_norm
from mstrain.passes.fusion import half_precision
from mstrain.passes.fusion.cached_attention import fuse_cached_attention
from mstrain.passes.fusion.cross_entropy import fuse_cross_entropy
from mstrain.passes.fusion.ctc import fuse_ctc
from mstrain.passes.fusion.dequantization import fuse_dequantization
from mstrain.passes.fusion.dropout import fuse_dropout
from mstrain.passes.fusion.embeddings import fuse_embeddings
from mstrain.passes.fusion.formulas import fuse_remainder, fuse_softmax
from mstrain.passes.fusion.group_norm import spell_group_norms
from mstrain.passes.fusion.layers import fuse_layers
from mstrain.passes.fusion.output_layer import fuse_output_layers, join_output_layers
from mstrain.passes.fusion.packing import pack_frozen_weights
from mstrain.passes.fusion.resampling import fuse_resampling
from mstrain.passes.fusion.reshapes import mark_reshapes
from mstrain.passes.fusion.stacks import fuse_stacked_products
from mstrain.passes.fusion.unfolding import unfold
from mstrain.passes.fusion.updates import fuse_updates
from mstrain.passes.fusion.views import views_of
from mstrain.passes.groups import merge_group_norms
from mstrain.passes.layout import to_layout
from mstrain.passes.own_pads import absorb_pads
from mstrain.passes.precision import compute_in_half_precision
from mstrain.passes.quantization.activations import spell_rounding, widen_downhill
from mstrain.passes.quantization.dequantize import dequantize_at_readers
from mstrain.passes.recompute import recompute_cheap_values
from mstrain.passes.rematerialize import rematerialize
from mstrain.passes.rewriter import Rewriter
from mstrain.passes.specialize import specialize
from mstrain.passes.stable_forms import stable_forms
from mstrain.passes.training_forms import training_forms
from mstrain.session.programs.goals import finish_step, optimizer_step
from mstrain.session.programs.kernel_forms import decompose_for_kernels
from mstrain.session.programs.spec import Goal, ProgramSpec


def _model_passes(state: "_Lowering") -> list[Pass]:
    """From the model with its loss to a specialised graph whose outputs end in the gradients."""
    spec, training = state.spec, state.needs_gradients
    return [
        # All the others need types.
        Pass(specialize, spec.shapes, changes=("types",)),
        # Before `merge_dense_layers`, which removes each Dropout that is still off.
        Pass(training_forms, spec.moving, spec.dropping, when=training, changes=("inputs", "updates")),
        Pass(with_draws, when=not training, changes=("inputs",)),
        # Before the passes that work on MatMul and on layouts.
        Pass(decompose_for_kernels, when=state.for_kernels),
        # These match what exporters write, so they come before the layout pass moves Transposes.
        Pass(stable_forms),
        Pass(merge_dense_layers),
        Pass(merge_group_norms),
        # It adds Transposes for `to_layout` to cancel.
        Pass(state.use_stored_layouts, changes=("outputs", "types")),
        Pass(to_layout),
        # Only now is no Transpose left between a layer and its BatchNorm.
        Pass(fold_batch_norm, spec.frozen),
        # After `to_layout`, so that it sums along the layers' own channels.
        Pass(spell_rounding, spec.moving if training else (), when=not state.for_file, changes=("updates",)),
        # After `spell_rounding`, which drops the rounding of what is only padded.
        Pass(absorb_pads, when=state.for_kernels),
        # It needs channels-last images, and the gradient rules need its result.
        Pass(unfold, training=training, when=state.for_kernels),
        # Before the gradients, so that `rematerialize` sees no logits.
        Pass(join_output_layers, when=state.for_kernels),
        Pass(state.add_gradients, when=training, changes=("outputs",)),
        Pass(state.widen_downhill, when=training),
        Pass(state.recompute_cheap_values, when=training and state.for_kernels),
        Pass(state.rematerialize, when=training and spec.kept_share < 1),
    ]


def _step_passes(state: "_Lowering") -> list[Pass]:
    """From there to the graph that is compiled."""
    spec, is_16_bit = state.spec, state.spec.precision != "float32"
    return [
        Pass(state.finish_step, when=spec.goal.has_loss, changes=("outputs", "updates", "variables")),
        Pass(compute_in_half_precision, spec.precision, when=is_16_bit and not state.for_kernels),
        # Fusion hides which gradients are sensitive to rounding, and decides which values exist to be saved.
        Pass(state.choose_16_bit_activations, when=is_16_bit and state.for_kernels),
        # Only now does the graph have all the readers of each weight.
        Pass(dequantize_at_readers, changes=("inputs",)),
        *(FUSION if state.for_kernels else ()),
        Pass(state.multiply_in_bfloat16, when=spec.precision == "bfloat16" and kernels.has_bfloat16()),
        Pass(state.save_16_bit_activations, when=is_16_bit and state.for_kernels),
        # A packing depends on all that decides a kernel's plan.
        Pass(pack_frozen_weights, spec.frozen, copies_floats=spec.goal == Goal.PREDICT, when=state.for_kernels),
    ]


FUSION = (
    # All the others look through reshapes.
    Pass(mark_reshapes),
    # Ops with a kernel of their own.
    Pass(fuse_dropout),
    Pass(fuse_cross_entropy),
    Pass(fuse_output_layers),
    Pass(fuse_ctc),
    Pass(fuse_cached_attention),
    Pass(fuse_embeddings),
    Pass(fuse_resampling),
    # After `fuse_embeddings`, whose gradients it keeps sparse. `fuse_layers` would take an optimizer's first nodes.
    Pass(fuse_updates),
    # These match patterns of matrix products and elementwise nodes, which `fuse_layers` would take one by one.
    Pass(fuse_stacked_products),
    Pass(fuse_softmax),
    Pass(fuse_layers),
    # After the lookups and layers, which dequantise their own weights.
    Pass(fuse_dequantization),
    # It writes elementwise nodes and reductions for `fuse_remainder`.
    Pass(spell_group_norms),
    # The general kernel takes what no faster one has.
    Pass(fuse_remainder),
)
"""The rows that hand nodes to the CPU kernels. They apply to any specialised graph."""


def lower(spec: ProgramSpec, observe: Observer | None = None) -> Graph:
    """The graph to compile for `spec`. `observe` sees the graph after each pass."""
    state = _Lowering(spec, kernels.enabled())
    if spec.goal in (Goal.APPLY, Goal.APPLY_ACCUMULATED):
        return run_passes(optimizer_step(spec), _step_passes(state), observe)
    return run_passes(spec.graph, [*_model_passes(state), *_step_passes(state)], observe)


def forward_and_backward(spec: ProgramSpec) -> tuple[Graph, dict[str, str]]:
    """The specialised graph with no kernel's ops, and the gradient of each weight that has one."""
    state = _Lowering(spec, for_kernels=False, for_file=True)
    graph = run_passes(spec.graph, _model_passes(state))
    return graph, state.gradients(graph)


class _Lowering:
    """The passes that share what they find."""

    def __init__(self, spec: ProgramSpec, for_kernels: bool, for_file: bool = False) -> None:
        self.spec, self.for_kernels, self.for_file = spec, for_kernels, for_file
        self.needs_gradients = bool(spec.trainable) and not spec.differentiated
        self._with_gradients = spec.trainable if spec.differentiated else ()

    def gradients(self, graph: Graph) -> dict[str, str]:
        """The last outputs of `graph`, by the weight whose gradient each is."""
        first = len(graph.outputs) - len(self._with_gradients)
        return dict(zip(self._with_gradients, graph.outputs[first:]))

    def use_stored_layouts(self, graph: Graph) -> Graph:
        """Read each variable, and give each gradient that the graph has already, in the layout of the store."""
        builder, perms, views = Rewriter(graph), self.spec.perms, {}
        for name in sorted(graph.variables.intersection(perms)):
            builder.store(name, graph.tensors[name].transpose(perms[name]))
            views[name] = builder.add("Transpose", name, name=name, perm=inverse(perms[name]))
        builder.keep(*(node.renamed(views) for node in graph.nodes))
        gradients = self.gradients(graph)
        outputs = [views.get(name, name) for name in graph.outputs[: len(graph.outputs) - len(gradients)]]
        for weight, gradient in gradients.items():
            outputs.append(builder.add("Transpose", gradient, perm=perms[weight]) if weight in perms else gradient)
        return builder.finish(outputs=tuple(outputs))

    def add_gradients(self, graph: Graph) -> Graph:
        self._forward_count = len(graph.nodes)
        graph, gradients = differentiate(graph, graph.outputs[0], self.spec.trainable)
        self._with_gradients = tuple(gradients)
        return graph

    def widen_downhill(self, graph: Graph) -> Graph:
        forward, graph = set(graph.nodes[: self._forward_count]), widen_downhill(graph)
        self._forward_count = len(forward.intersection(graph.nodes))
        return graph

    def recompute_cheap_values(self, graph: Graph) -> Graph:
        return recompute_cheap_values(graph, self._forward_count)

    def rematerialize(self, graph: Graph) -> Graph:
        return rematerialize(graph, self._forward_count, self.spec.kept_share, barriers=not kernels.enabled())

    def finish_step(self, graph: Graph) -> Graph:
        self._loss = graph.outputs[0]
        return finish_step(graph, self.spec, self.gradients(graph))

    def choose_16_bit_activations(self, graph: Graph) -> Graph:
        self._rounded = half_precision.activations(graph, self._loss)
        # Kernels read a reshaped loss under its first name, and fusion keeps no other.
        self._loss = views_of(graph, self._loss)[0][0].tensor
        return graph

    def multiply_in_bfloat16(self, graph: Graph) -> Graph:
        return half_precision.multiply_in_bfloat16(graph, self._rounded)

    def save_16_bit_activations(self, graph: Graph) -> Graph:
        return half_precision.save_in_half_precision(graph, self._rounded, self._loss, self.spec.precision)
