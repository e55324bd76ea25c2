"""Starting a train session from the arguments of `compile`. A refusal leaves the model as it was."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mstrain import checks
from mstrain.passes.differentiate import require_gradients
from mstrain.passes.lora import LoRA
from mstrain.passes.precision import PRECISIONS
from mstrain.session.meters import Meter
from mstrain.session.network.adaptation import Adaptation, adapt
from mstrain.session.network.core import Network
from mstrain.session.objectives.choice import adopt, choose_objective
from mstrain.session.objectives.function import Objective
from mstrain.session.optimizers.stored import StoredOptimizer
from mstrain.session.training.carry import state_links
from mstrain.session.training.objective_session import ObjectiveSession
from mstrain.session.training.optimizer_state import check_rate
from mstrain.session.training.setup import Setup, checked_rate, choose_optimizer
from mstrain.session.training.train_session import Progress, TrainSession
from mstrain.session.training.trainable import choose_trainable


@dataclass(frozen=True)
class Options:
    """The arguments of `compile`, unchecked."""

    optimizer: Any
    loss: Any
    learning_rate: Any
    trainable: Any
    freeze_batch_norm: Any
    lora: Any
    accumulate: Any
    precision: Any
    memory_budget: Any
    carry: Any = None

    @property
    def keep_stored_step(self) -> bool:
        named = (self.optimizer, self.loss, self.trainable, self.lora, self.memory_budget, self.carry)
        plain = not self.freeze_batch_norm and str(self.precision).lower() == "float32"
        return plain and all(option is None for option in named)


def start_session(
    network: Network,
    options: Options,
    meters: Sequence[Meter],
    progress: Progress,
    former: TrainSession | None,
    *,
    merge: bool = True,
) -> TrainSession:
    """The session that replaces `former`. Adapters stay if the same ones are asked for. Else they `merge`, or just go."""
    current, adaptation = network.adaptation, None
    if options.lora is not None:
        adaptation = Adaptation.plan(network, checks.instance("lora", options.lora, LoRA, "a mstrain.LoRA"))
    setup = _checked_setup(network, options, meters, adaptation, current)
    adopt(network, setup.objective, meters)
    if former:
        former.close()
    adapt(network, adaptation, merge=merge)
    if merge and current and current is not adaptation and current.unties:
        # The options may select the new weight.
        setup = _checked_setup(network, options, meters, network.adaptation, network.adaptation)
    network.make_trainable(setup.trainable)
    kind = ObjectiveSession if isinstance(options.loss, Objective) else TrainSession
    session = kind(network, setup, meters, progress)
    # A stored step that is kept goes on counting, unless it is given a schedule to start.
    if former and former.setup.stored and setup.stored and not callable(setup.learning_rate):
        session.optimizer.updates = former.optimizer.updates
        session.optimizer.schedule = former.optimizer.schedule if setup.learning_rate is None else None
    return session


def _checked_setup(
    network: Network,
    options: Options,
    meters: Sequence[Meter],
    adaptation: Adaptation | None,
    current: Adaptation | None,
) -> Setup:
    training = network.file.training
    stored = training is not None and options.keep_stored_step
    adapters = adaptation.shapes if adaptation else {}
    weights = [name for name in network.weights if not current or name not in current.shapes]
    if training and stored:
        trainable = tuple(StoredOptimizer(training).nodes)
    else:
        trainable = choose_trainable(network, weights, options.trainable, adapters)
    adapted = [adapter.weight for adapter in adaptation.adapters] if adaptation else []
    require_gradients(network.graph, [*trainable, *adapted])
    shapes = {name: adapters.get(name) or network.graph.tensors[name].shape for name in trainable}
    if options.carry and isinstance(options.loss, Objective):
        raise ValueError(
            "carry: an Objective gives each pass its inputs. Hand the state from pass to pass in the function."
        )
    carry = state_links(network, options.carry)
    setup = Setup(
        choose_optimizer(network, options.optimizer, shapes),
        choose_objective(network, options.loss, meters, [link.output for link in carry]),
        trainable,
        checked_rate(options.learning_rate),
        checks.flag("freeze_batch_norm", options.freeze_batch_norm),
        checks.integer("accumulate", options.accumulate, minimum=1),
        checks.choice("precision", options.precision, PRECISIONS),
        None if options.memory_budget is None else checks.byte_size("memory_budget", options.memory_budget),
        stored,
        carry,
    )
    check_rate(setup.optimizer, setup.learning_rate)
    return setup
