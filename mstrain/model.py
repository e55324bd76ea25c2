"""The facade: it checks arguments, adapts callbacks and metrics, and delegates to sessions."""

import copy
import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from mstrain import adapters, checks
from mstrain.callbacks import Callback, History
from mstrain.data.dataset import Dataset
from mstrain.data.preprocessing import Preprocessor
from mstrain.files import PathLike
from mstrain.formats import TRAINABLE, dispatch
from mstrain.formats.cutting import cut
from mstrain.formats.model_file import ModelFile
from mstrain.graph import TensorSpec
from mstrain.metrics import Metric
from mstrain.passes.analysis.outputs import Scale
from mstrain.passes.lora import LoRA
from mstrain.passes.quantization import weights as quantization
from mstrain.session import adapter_files, copying, drawing, forks, summary, training_export, weight_files
from mstrain.session import export as exporting
from mstrain.session.calibrating.quantizing import quantized_copy
from mstrain.session.calibrating.sample import Sample
from mstrain.session.fitting import feeding, loop, predicting
from mstrain.session.fitting.objective_data import one_batch
from mstrain.session.fitting.replay import AddedClasses
from mstrain.session.fitting.resume import resumable
from mstrain.session.generating.generation import Generation
from mstrain.session.network import heads, joining
from mstrain.session.network.adaptation import adapt
from mstrain.session.network.core import Network
from mstrain.session.network.inputs import one_or_tuple
from mstrain.session.network.outputs import class_axis_of, output_meaning
from mstrain.session.objectives.function import Objective
from mstrain.session.objectives.options import Loss
from mstrain.session.run import Run
from mstrain.session.training.proximal import proximal_term
from mstrain.session.training.start import Options, start_session
from mstrain.session.training.train_session import Progress, TrainSession


class Model:
    """A network that predicts, trains and exports.

    Make one with `load`, `from_torch`, `from_jax`, `transfer` or `replace_head`.

    Example:
        >>> model = Model.load("mobilenet.onnx").replace_head(5)
        >>> model.compile("adam", "cross_entropy", metrics=["accuracy"])
        >>> model.fit(x, y, epochs=10)
        >>> model.export("personal.ms")

    Attributes:
        metadata: JSON values, such as class names and preprocessing, that travel with exports.
    """

    def __init__(self, file: ModelFile, head: Iterable[str] = ()) -> None:
        checks.instance("file", file, ModelFile, "a ModelFile; use Model.load for a path")
        self.metadata: dict[str, Any] = copy.deepcopy(dict(file.metadata))
        self._unchecked_network = Network(file, frozenset(head))
        self._progress = Progress()
        self._session: TrainSession | None = None
        self._options: Options | None = None
        self._stored_head: ModelFile | None = None
        self._added_classes: AddedClasses | None = None
        if file.training:
            self.compile()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return copying.copied(self, self._unchecked_network.store, memo)

    def __copy__(self) -> "Model":
        # A shallow copy would train the original too.
        return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return copying.reduced(self, self._unchecked_network.store)

    @classmethod
    def load(
        cls, source: PathLike | bytes, *, outputs: str | Sequence[str] | None = None, signature: str | None = None
    ) -> "Model":
        """Read a `.ms` inference or training graph, or an ONNX, `.tflite` or GGUF file, from a path or from bytes.

        `source` may also be a folder of Transformers or sentence-transformers, or "hf://org/name" to download one.

        Args:
            outputs: Keep only what computes these tensors. The rest of the file may hold unsupported ops, such as a
                detector's NonMaxSuppression. Inputs that they do not need go, and so does a stored training step.
            signature: The signature of a `.tflite` file to read. Inputs and outputs then have its names. A file with
                several needs it, unless one is "serving_default".

        Raises:
            ModelError: If the model is unreadable or unsupported, with all the reasons.
        """
        forks.require_usable_jax()
        return cls(dispatch.read(source, None if outputs is None else checks.texts("outputs", outputs), signature))

    @classmethod
    def from_jax(cls, apply: Callable[..., Any], params: Any, *example_inputs: Any) -> "Model":
        """Trace `apply(params, *inputs)`. Leaves of `params` become weights, named by their paths joined with "."."""
        from mstrain.formats import jaxpr

        forks.require_usable_jax()
        return cls(jaxpr.read(apply, params, example_inputs))

    @classmethod
    def from_torch(cls, module: Any, *example_inputs: Any, outputs: str | Sequence[str] | None = None) -> "Model":
        """Trace `module(*example_inputs)`, with its parameters' names, `requires_grad`, ties, dropout and BatchNorm.

        Args:
            example_inputs: Tensors or NumPy arrays. A last dict holds the arguments that go by name.
            outputs: The outputs to keep, such as "logits". All by default.

        Raises:
            ModelError: If the module cannot be traced, or trains in a way that a graph cannot.
        """
        forks.require_usable_jax()
        from mstrain.formats import torch

        names = None if outputs is None else checks.texts("outputs", outputs)
        file, reference = torch.read_with_reference(module, example_inputs, names)
        model = cls(file)
        reference.require_agreement(file, model._network.run)
        model._network.release()
        return model

    @classmethod
    def transfer(
        cls,
        backbone: "Model",
        head: "Model | int",
        *,
        features: str | Sequence[str] | None = None,
        mask: str | bool | None = None,
    ) -> "Model":
        """A frozen copy of `backbone` under a trainable head.

        Args:
            head: A model, or the number of outputs of a new dense layer.
            features: The backbone's tensors to join, in the order of the head's inputs. By default its outputs.
            mask: The input or tensor that is 0 at the tokens which a new dense layer's mean leaves out, or False for
                none. By default it is found by what the backbone does with it.
        """
        source = checks.instance("backbone", backbone, Model, "a Model").to_file()
        names = None if features is None else checks.texts("features", features)
        if not isinstance(head, Model):
            return cls(*heads.on_features(source, checks.integer("head", head, minimum=1), names, mask))
        if mask is not None:
            raise ValueError("mask: it applies to a new dense layer; a model as the head does its own pooling")
        file = dataclasses.replace(head.to_file(), training=training_export.stored_training(head._network))
        model = cls(*joining.with_head(source, file, names))
        model._stored_head = file if file.training else None
        return model

    def replace_head(self, outputs: int) -> "Model":
        """A transfer model: a frozen copy of this one, with a new last layer for `outputs` classes.

        The output keeps its name and its other axes, and what followed the old layer follows the new one.
        """
        return type(self)(*heads.replace_head(self.to_file(), checks.integer("outputs", outputs, minimum=1)))

    def add_classes(self, names: str | Sequence[str]) -> "Model":
        """A transfer model whose head has the old classes' rows, then new ones. `metadata["classes"]` grows.

        Fit it on examples of the old classes too. Unless it is given weights, `fit` then makes up for how few they are.
        """
        added = checks.texts("names", names)
        model = type(self)(*heads.add_classes(self.to_file(), added))
        total = len(model.metadata["classes"])
        model._added_classes = AddedClasses(total - len(added), total)
        return model

    def quantize(self, kind: str, *, calibration: Any = None) -> "Model":
        """A copy whose matrices, filters and tables are rounded to "int8", or to "int4" in blocks of 32.

        They stay packed while they are frozen, as under LoRA. One that trains gets a float master, which each step rounds
        again. This model's adapters are merged before the rounding, and the copy is not compiled.

        Args:
            calibration: Inputs, as `predict` takes them. The activations then get int8 too, as in `export`.
        """
        kind = checks.choice("kind", kind, quantization.PACKED_BITS)
        model = type(self)(*quantized_copy(self._network, self._snapshot(), kind, calibration))
        model._added_classes = self._added_classes
        return model

    def compile(
        self,
        optimizer: Any = None,
        loss: str | Loss | Objective | Callable[[Any, Any], Any] | Mapping[str, Any] | None = None,
        *,
        learning_rate: float | Callable[[Any], Any] | None = None,
        metrics: Iterable[str | Metric] | Mapping[str, Iterable[str | Metric]] = (),
        trainable: str | Sequence[str] | None = None,
        freeze_batch_norm: bool = False,
        lora: LoRA | None = None,
        accumulate: int = 1,
        precision: str = "float32",
        memory_budget: int | str | None = None,
        carry: Mapping[str, str] | None = None,
    ) -> None:
        """Set up training. The weights stay; the optimizer starts afresh, unless a file's stored step is kept.

        Args:
            optimizer: "sgd", "momentum", "adam", "adamw", an `Optimizer` with options, or an optax transformation. By
                default the file's, or "adam".
            loss: The name of a `Loss`, a `Loss` with options, or a JAX function `(y_pred, y)` that gives one loss for
                each example; or a dict of those by output, which are summed. By default the file's.
                An `Objective` runs the model itself, and needs no `y`.
            learning_rate: A number, or a schedule over the count of updates. By default the file's, or 0.001.
            metrics: Names and `Metric`s, or a dict of lists of them by output.
            trainable: Glob patterns over weight names, of which those that start with "!" exclude, and exact names of
                constants. By default every weight that is not frozen, or a transfer model's head.
            freeze_batch_norm: Use stored statistics everywhere, while scales and offsets still train.
            lora: Adapters to add. Then only they, a new head and what `trainable` names train.
            accumulate: How many batches make one update.
            precision: "bfloat16" or "float16" for activations. Weights and statistics stay float32.
            memory_budget: The bytes that training may add to the loaded model, as a number or as text such as "256MB".
            carry: For each input that is a recurrent state, the output that holds its next value. Each batch then starts
                from the states that the one before it left.
        """
        if self._session and self._session.fitting:
            raise ValueError(
                "compile: the model is in the middle of a fit. Call run.request_stop(), then compile and fit again."
            )
        options = Options(
            optimizer,
            loss,
            learning_rate,
            trainable,
            freeze_batch_norm,
            lora,
            accumulate,
            precision,
            memory_budget,
            carry,
        )
        meters = adapters.to_meters(metrics)
        self._session = start_session(self._network, options, meters, self._progress, self._session)
        self._options = options

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        validation_data: Any = None,
        validation_split: float | None = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | Sequence[float] | Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] = (),
        shuffle: bool | None = None,
        seed: int = 0,
        verbose: bool = True,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        cache_features: bool = True,
    ) -> History:
        """Train, going on from the model's count of epochs, and return each epoch's logs.

        Args:
            x: An array, a tuple of them in input order, or a dict by input name. Examples of different lengths come as
                a list in place of an array. Without `y`, a loader or any re-iterable of `(x, y)` batches.
            y: The labels, or a dict of them by output name.
            epochs: How many to run; with `checkpoint`, the total to reach.
            batch_size: 32, or that of a stored step.
            validation_data: `(x, y)`, `(x, y, sample_weight)`, a loader or a re-iterable of batches.
            validation_split: The share of the examples to hold out, chosen by `seed`.
            sample_weight: A weight for each example or for each label, or a dict of such arrays by output.
            shuffle: Arrays and loaders are shuffled unless this is False. Other streams keep their order.
            seed: With the model's counts, decides order, augmentation and dropout.
            checkpoint: A folder to save the run in after each epoch, and to go on from if it holds one.
            checkpoint_every: Also save after this many steps.
            cache_features: Run a frozen prefix once for each example, rather than in every epoch.

        Raises:
            FloatingPointError: If the loss or a gradient stays non-finite, or the model has stopped predicting finite
                values. The message names the tensor that is the cause.
        """
        session, history = self._compiled("fit"), History()
        epochs, seed = checks.integer("epochs", epochs, minimum=0), checks.integer("seed", seed, minimum=0)
        if session.fitting:
            raise ValueError("fit: the model is in the middle of another fit")
        if checkpoint_every is not None:
            checks.integer("checkpoint_every", checkpoint_every, minimum=1)
        if checkpoint is not None or checkpoint_every is not None:
            checks.instance("checkpoint", checkpoint, (str, os.PathLike), "a folder")
        hooks = adapters.to_hooks(callbacks, verbose=verbose, history=history)
        data = feeding.FitData(
            session,
            x,
            y,
            metadata=self.metadata,
            batch_size=batch_size,
            validation_data=validation_data,
            validation_split=validation_split,
            sample_weight=sample_weight,
            class_weight=class_weight,
            shuffle=None if shuffle is None else checks.flag("shuffle", shuffle),
            seed=seed,
        )
        end_epoch = epochs if checkpoint is not None else self._progress.epochs + epochs
        run = Run(self, self._progress.epochs, end_epoch=end_epoch, training=True)
        data.check_all_epochs(run.end_epoch - run.epoch)
        if self._added_classes and class_weight is None and sample_weight is None:
            class_weight = self._added_classes.class_weight(session, data.training)
        fit = loop.Fit(session, data.training, data.validation, hooks, run, class_weight)
        self._progress.seed = seed
        with ExitStack() as stack:
            if checkpoint is not None:
                stack.enter_context(resumable(fit, checkpoint, checkpoint_every, verbose))
            if checks.flag("cache_features", cache_features):
                repeats = run.end_epoch - run.epoch > 1 and data.may_repeat
                stack.enter_context(session.steps.transfer.running(data.batch_size, keep=repeats))
            self.metadata.update(data.metadata)
            fit()
        return history

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        sample_weight: Any = None,
        callbacks: Iterable[Callback] = (),
        verbose: bool = True,
    ) -> dict[str, Any]:
        """The loss and each metric over the data, with every example counted once."""
        session = self._compiled("evaluate")
        batches = feeding.labelled_batches(
            session, x, y, metadata=self.metadata, batch_size=batch_size, sample_weight=sample_weight
        )
        hooks = adapters.to_hooks(callbacks, verbose=verbose)
        run = Run(self, self._progress.epochs, end_epoch=self._progress.epochs + 1)
        return loop.evaluate(session, batches, hooks, run)

    def predict(self, x: Any, *, batch_size: int | None = None) -> Any:
        """The outputs for arrays or a loader: an array, or a tuple of them, in the file's dtypes.

        For examples of different lengths, an output with a dynamic axis is a list, with each at its own length.
        """
        return one_or_tuple(predicting.predict(self._network, x, batch_size, self.metadata))

    def __call__(self, *inputs: Any) -> Any:
        """The outputs for these inputs as one batch."""
        x = inputs[0] if len(inputs) == 1 else inputs
        return one_or_tuple(predicting.predict_as_one_batch(self._network, x, self.metadata))

    def generate(
        self, prompt: Any, *, max_tokens: int = 128, temperature: float = 0.0, top_p: float = 1.0, seed: int = 0
    ) -> Any:
        """A language model's answer: the new text for text or messages, and the new ids for token ids.

        It stops at the model's end token, which ids include and text does not, or when the model's length is used up.

        Args:
            prompt: A string, a list of dicts with a "role" and a "content", or one row of token ids.
            temperature: 0 always takes the likeliest token. Otherwise it divides the logits, and tokens are drawn.
            top_p: Draw only among the likeliest tokens that have this probability together.
        """
        return Generation(self._network, prompt, max_tokens, temperature, top_p, seed).whole()

    def stream(
        self, prompt: Any, *, max_tokens: int = 128, temperature: float = 0.0, top_p: float = 1.0, seed: int = 0
    ) -> Iterator[Any]:
        """The answer of `generate` as it comes: pieces of text that end in whole characters, or one id at a time."""
        return Generation(self._network, prompt, max_tokens, temperature, top_p, seed).pieces()

    def train_step(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> float:
        """Train on one batch, and return its loss before the update. With `accumulate=n`, every n-th call updates."""
        session = self._compiled("train_step")
        outcome = session.train(one_batch(session, self._preprocessor(), x, y, sample_weight))
        if not outcome.accepted and outcome.weight:
            loop.warn_of_skipped_step(f"step {self._progress.steps - 1}")
        return outcome.loss

    def reset_state(self) -> None:
        """Let the next batch start from zeros, rather than from the states that `carry` names."""
        session = self._compiled("reset_state")
        if not session.setup.carry:
            raise ValueError("reset_state: the model carries no state. Compile it with carry={input: output}.")
        session.state.values = {}

    def proximal(self, mu: float) -> AbstractContextManager[None]:
        """Within `with`, each update also minimises `mu / 2` times the squared distance from the weights as they are now.

        This is FedProx's term, for any optimizer. Logs and `gradients` leave it out.
        """
        return proximal_term(self._compiled("proximal"), checks.number("mu", mu, minimum=0))

    def gradients(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> dict[str, np.ndarray]:
        """The gradient of the batch's loss for each trainable weight. Nothing changes."""
        session = self._compiled("gradients")
        return session.gradients(one_batch(session, self._preprocessor(), x, y, sample_weight))

    def apply_gradients(self, grads: Mapping[str, Any]) -> None:
        """Take one optimizer step from a dict such as `gradients` returns."""
        if not self._compiled("apply_gradients").apply_gradients(grads):
            loop.warn_of_skipped_step("apply_gradients")

    def get_weights(self) -> dict[str, np.ndarray]:
        """Copies of the weights and running statistics, by the source's names and in its layouts."""
        return self._network.store.read_all((*self._network.weights, *self._network.statistics))

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Set any of the arrays that `get_weights` returns: all that are given, or none."""
        network = self._network
        (self._session or network).set_weights(weights)

    def save_weights(self, path: PathLike, *, trainable_only: bool = False) -> None:
        """Write `get_weights` as a `.safetensors` file, or under any other name as an `.npz` file.

        Args:
            trainable_only: Write just what training changes. Adapters are saved with their `alpha`.
        """
        changing = (*self.trainable_names, *self.statistic_names)
        names = changing if checks.flag("trainable_only", trainable_only) else None
        weight_files.save(path, self._network, names)

    def load_weights(self, path: PathLike) -> None:
        """`set_weights` from an `.npz` or `.safetensors` file, or from the state of an exported trainer.

        Adapters that had another `alpha` are refused.
        """
        self.set_weights(weight_files.load(path, self._network))

    def export_adapter(self, path: PathLike) -> exporting.ExportReport:
        """Write the LoRA adapters as PEFT's folder, with their rank, alpha and targets, and any other layer that trains.

        A `path` that ends in ".gguf" gives a file for llama.cpp's `--lora`.
        """
        changing = (*self.trainable_names, *self.statistic_names) if self._session else ()
        return adapter_files.export(path, self._network, changing)

    def load_adapter(self, path: PathLike) -> None:
        """Take on the adapters in PEFT's folder, a GGUF file or "hf://org/name", in place of any that the model has.

        It needs no `compile`. A compiled model that lacks these adapters is compiled again with them.

        Raises:
            ModelError: If they do not fit the model, which then stays as it was.
        """
        network, session = self._network, self._session
        adaptation, weights = adapter_files.load(path, network)
        if not (session and self._options):
            adapt(network, adaptation, merge=False)
        elif adaptation is not network.adaptation:
            if session.fitting:
                raise ValueError("load_adapter: the model is in the middle of a fit, with other adapters or none")
            options = dataclasses.replace(self._options, lora=adaptation.lora)
            self._session = start_session(network, options, session.meters, self._progress, session, merge=False)
        self.set_weights(weights)
        network.adaptation.loaded_with.update(weights)

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        """Copies of the optimizer's variables by name, with its learning rate and count of updates."""
        return self._compiled("get_optimizer_state").optimizer.read()

    def set_optimizer_state(self, state: Mapping[str, Any]) -> None:
        """Set any of the arrays that `get_optimizer_state` returns: all that are given, or none."""
        self._compiled("set_optimizer_state").optimizer.write(state)

    @property
    def learning_rate(self) -> Any:
        """The next update's rate, or None if an optax transformation hides it. Setting one replaces a schedule."""
        return self._compiled("learning_rate").optimizer.rate

    @learning_rate.setter
    def learning_rate(self, rate: float | Callable[[Any], Any]) -> None:
        self._compiled("learning_rate").optimizer.set_rate(rate)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, shape and dtype of each input, as the source declares them.

        A quantised one also has a `scale` and a `zero_point`.
        """
        return self._unchecked_network.declared_inputs

    def inputs_for(self, data: Dataset) -> tuple[TensorSpec, ...]:
        """The inputs that a loader feeds, for its `bind`. They lack any mask that padding fills."""
        return feeding.inputs_for(self._network, data)

    def tokenize(self, data: Dataset) -> Dataset:
        """A loader with its texts as this model's tokens, to look at. `fit`, `evaluate` and `predict` do this themselves."""
        return feeding.tokenized(self._network, checks.instance("data", data, Dataset, "a loader, such as a TextFile"))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, shape and dtype of each output, as the source declares them.

        A quantised one also has a `scale` and a `zero_point`.
        """
        return self._unchecked_network.declared_outputs

    @property
    def tokenizer(self) -> Any:
        """The model's `tokenizers.Tokenizer`, or None. It can be set, as for an ONNX file."""
        return self._unchecked_network.file.vocabulary.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        network = self._unchecked_network
        network.file = dataclasses.replace(network.file, vocabulary=network.file.vocabulary.with_tokenizer(tokenizer))

    @property
    def chat_template(self) -> str | None:
        """The Jinja source that turns messages into the model's text, or None."""
        return self._unchecked_network.file.vocabulary.chat_template

    @property
    def output_activation(self) -> str | None:
        """Either "softmax" or "sigmoid" if the first float output holds probabilities, else None."""
        meaning = output_meaning(self._network.file)
        return meaning.activation if meaning.scale == Scale.PROBABILITIES else None

    @property
    def output_scale(self) -> str | None:
        """What that output holds: "logits", "log-probabilities" or "probabilities". None if the graph leaves it open."""
        scale = output_meaning(self._network.file).scale
        return scale and scale.value

    @property
    def output_class_axis(self) -> int | None:
        """The axis, counted from 0, on which that output has its classes. None if it has none, or several may be."""
        return class_axis_of(self._network.file)

    @property
    def has_stored_loss(self) -> bool:
        """Whether the model came with a loss and an optimizer, as a `.ms` training graph does."""
        return self._unchecked_network.file.training is not None

    @property
    def trainable_names(self) -> tuple[str, ...]:
        """The weights that train, or would with the defaults of `compile`."""
        return self._session.setup.trainable if self._session else self._unchecked_network.default_trainable

    @property
    def statistic_names(self) -> tuple[str, ...]:
        """The running statistics that training moves."""
        return self._session.specs.moving if self._session else ()

    @property
    def variance_names(self) -> tuple[str, ...]:
        """The running statistics that are variances."""
        return self._unchecked_network.variances

    def summary(self) -> str:
        """A table of the layers and their tensors, what trains, and the memory that it needs."""
        return summary.summarize(self._network, self._session)

    def draw(self, path: PathLike, *, passes: bool = False) -> None:
        """Write the graph as Graphviz text; with `passes`, also one numbered file after each pass, beside it."""
        drawing.draw(self._network.example(), path)
        if checks.flag("passes", passes):
            drawing.draw_passes(self._network, path)

    def to_file(self) -> ModelFile:
        """The inference graph with copies of the current weights, as the formats' writers take it."""
        return self._snapshot(self._network.weights)

    def _snapshot(self, apart: Collection[str] = ()) -> ModelFile:
        with self._network.store.lock:
            return exporting.snapshot(self._network, self.metadata, apart)

    def export(
        self,
        path: PathLike,
        *,
        training: bool = False,
        quantize: str | None = None,
        calibration: Any = None,
        integer_io: bool = False,
        outputs: str | Sequence[str] | None = None,
    ) -> exporting.ExportReport:
        """Write the model as `.ms`, `.onnx`, `.tflite`, `.mlmodel` or `.gguf`, whole or not at all. It stays as it was.

        A `path` that ends in a slash or has no suffix gives a Transformers folder, with the tokenizer.

        Args:
            training: Write a `.ms` training graph, with the loss, the backward pass and the optimizer's state.
            quantize: Store the weights as "int8" or "float16", or a quantised model as "float32". By default it keeps
                its scheme.
            calibration: Inputs, as `predict` takes them, of which up to 512 run. With "int8", the activations then get
                int8 too, in the ranges that these inputs give them.
            integer_io: Give a model with quantised activations int8 inputs and outputs in place of floats.
            outputs: Keep only what computes these tensors.

        Raises:
            ModelError: If the format cannot express the model, naming the nodes.
        """
        kind = None if quantize is None else checks.choice("quantize", quantize, quantization.KINDS)
        target = dispatch.format_of(path)
        exporting.check_int8_options(target, kind, calibration, integer_io)
        file = self.to_file() if target.has_graph and not kind else self._snapshot()
        if checks.flag("training", training):
            if not target.trains or kind or integer_io or outputs is not None:
                raise ValueError(
                    f"training: a training graph is a whole {TRAINABLE} file in float32, without quantize or outputs"
                )
            with self._network.store.lock:
                file = training_export.for_training(file, self._compiled("export(training=True)"), self._stored_head)
        elif outputs is not None:
            file = cut(file, checks.texts("outputs", outputs))
        sample = None if calibration is None else Sample(self._network, calibration, self.metadata)
        return exporting.write(file, path, kind, sample, integer_io=integer_io)

    def export_trainer(
        self,
        folder: PathLike,
        *,
        target: str = "host",
        batch_size: int = 32,
        name: str = "trainer",
        sizes: Mapping[str, int | Sequence[int]] | None = None,
    ) -> exporting.ExportReport:
        """Write the compiled training step and prediction as a library for C, with the state to go on from.

        Args:
            target: "host", "linux-x86_64", "linux-arm64", "android-arm64", "ios-arm64" or "macos-arm64".
            batch_size: The most examples in a call.
            name: Of the files, and the prefix of all names in C.
            sizes: The size of each dynamic axis by its name, or one example's shape by its input's name. By default
                those of the batch that the model last trained on, or else 128 for a sequence of tokens.

        Raises:
            ModelError: If the step needs more than the CPU kernels, as for a loss function in JAX, naming the nodes.
        """
        from mstrain.session.trainer.export import export_trainer

        session = self._compiled("export_trainer")
        of_weights = weight_files.metadata_of(session.network)
        path, size = export_trainer(session, folder, target, batch_size, name, sizes, self.metadata, of_weights)
        return exporting.ExportReport(path, size, 0.0, ())

    @property
    def _network(self) -> Network:
        """All that computes goes through this. `_unchecked_network` is for descriptions, which a forked child may read."""
        forks.require_usable_jax()
        return self._unchecked_network

    def _preprocessor(self) -> Preprocessor:
        return Preprocessor(self._unchecked_network.inputs.specs, self.metadata)

    def _compiled(self, caller: str) -> TrainSession:
        forks.require_usable_jax()
        if not self._session:
            raise ValueError(
                f"{caller}: the model has no loss yet. Call compile first, as in compile('adam', 'cross_entropy')."
            )
        return self._session
