"""A model and a device's data as a Flower ClientApp."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from mstrain import Model, checks
from mstrain.callbacks.base import scalars
from mstrain.data import Dataset, Rows
from mstrain.data.batches import Batches, Indexed
from mstrain.data.buckets import Bucketed
from mstrain.federated.mods import Mods
from mstrain.federated.privacy import Privacy, noisy_logs
from mstrain.federated.weights import as_record, checked, shared_weights, with_positive_variances
from mstrain.session.fitting import feeding
from mstrain.session.training.objective_session import ObjectiveSession

EXAMPLE_COUNT = "num-examples"
_STATISTICS = "mstrain-statistics"
_NOT_PER_ROUND = {"validation_split": "Give validation_data.", "checkpoint": "The server holds the run's state."}

_logger = logging.getLogger(__name__)


class _Refusal(ValueError):
    """A fault of the server's message, which the server may be told."""


class Client:
    """One device's part in a federation.

    A round's config may set "local-epochs", "lr" and FedProx's "proximal-mu".

    Args:
        model: Compiled, in the same way on every device and on the server.
        x: With `y`, the training data as `fit` takes it.
        validation_data: What evaluation rounds use: `(x, y)`, a loader or batches. By default the training data.
        local_statistics: Keep BatchNorm's running statistics on this device, from round to round.
        privacy: A `Privacy`, or True for the usual one, to send no exact loss, metric or count; False to send them.
            By default the mods of `client_app` decide.
        **options: Further arguments of `fit`, such as `epochs` and `batch_size`.
    """

    def __init__(
        self,
        model: Model,
        x: Any,
        y: Any = None,
        *,
        validation_data: Any = None,
        local_statistics: bool = False,
        privacy: Privacy | bool | None = None,
        **options: Any,
    ) -> None:
        self.model = checks.instance("model", model, Model, "a Model")
        self.local_statistics = checks.flag("local_statistics", local_statistics)
        checks.instance("privacy", privacy, (Privacy, bool, type(None)), "a federated.Privacy, True or False")
        self.privacy = Privacy() if privacy is True else privacy
        for name, remedy in sorted(_NOT_PER_ROUND.items()):
            if name in options:
                raise TypeError(f"{name}: a federated round does not take it. {remedy}")
        if validation_data is None:
            validation_data = (x, y)
        self._training, self._options = (x, y), options
        self._validation = validation_data if isinstance(validation_data, tuple) else (validation_data, None)
        if len(self._validation) != 2:
            raise ValueError(
                f"validation_data: expected (x, y), a loader or batches, got {len(self._validation)} items"
            )
        for name, data in (("x", x), ("validation_data", self._validation[0])):
            if isinstance(data.x if isinstance(data, Rows) else data, Iterator):
                raise ValueError(
                    f"{name}: a round also counts the batches, which an iterator gives once. Pass a re-iterable."
                )
        if isinstance(batches := self._batches(x, y), Indexed):
            _adopt_preprocessing(model, batches.dataset)

    def train(self, message: Message, context: Context) -> Message:
        """Train from the message's weights, and reply with the new ones, the last epoch's logs and the example count."""
        return _answer(message, lambda: self._train(message, context, Mods(())), private=bool(self.privacy))

    def evaluate(self, message: Message, context: Context) -> Message:
        """Evaluate the message's weights, and reply with the loss, the metrics and the example count."""
        return _answer(message, lambda: self._evaluate(message, context, Mods(())), private=bool(self.privacy))

    def _train(self, message: Message, context: Context, mods: Mods) -> Message:
        logged: list[str] = []
        made: list[dict[str, bytes]] = []

        def update(message: Message, context: Context) -> Message:
            content = self._fit(message.content, context, noisy=mods.may_protect or bool(self.privacy))
            logged.extend(content.metric_records["metrics"])
            made.extend(_array_bytes(content))
            return Message(content, reply_to=message)

        reply = mods.around(update)(message, context)
        if reply.has_error():
            return reply
        # A user's own mod counts as a privacy mod if it changes the weights.
        is_protected = bool(mods.privacy) or _array_bytes(reply.content) != made
        if is_protected:
            for key, arrays in list(reply.content.array_records.items()):
                reply.content[key] = with_positive_variances(arrays, self.model.variance_names)
        if self.privacy or (self.privacy is None and is_protected):
            _withhold(reply.content, logged)
        return reply

    def _fit(self, content: RecordDict, context: Context, *, noisy: bool) -> RecordDict:
        config = {name: value for record in content.config_records.values() for name, value in record.items()}
        options = {"verbose": False, **self._options}
        try:
            epochs = config.get("local-epochs", options.get("epochs", 1))
            options["epochs"] = checks.integer("local-epochs", epochs, minimum=1)
            # Every round runs in a new process, whose model counts from 0 and would repeat its order and dropout.
            server_round = checks.integer("server-round", config.get("server-round", 0), minimum=0)
            options["seed"] = options.get("seed", 0) + server_round
            mu = checks.number("proximal-mu", config.get("proximal-mu", 0), minimum=0)
            rate = checks.number("lr", config["lr"], minimum=0) if "lr" in config else None
            if rate is not None and self.model.learning_rate is None:
                raise ValueError("lr: the optax optimizer owns its rate. Build it with optax.inject_hyperparams.")
        except (TypeError, ValueError) as error:
            raise _Refusal(error) from error
        key, received = self._receive(content, context, noisy=noisy)
        if rate is not None:
            self.model.learning_rate = rate
        with self.model.proximal(mu) if mu else nullcontext():
            history = self.model.fit(*self._training, **options)
        logs = {name: values[-1] for name, values in history.items()}
        weights = self.model.get_weights()
        if self.local_statistics:
            context.state[_STATISTICS] = as_record({name: weights[name] for name in self.model.statistic_names})
        # Some strategies pair arrays by position, so the server's order is kept.
        arrays = as_record({name: weights[name] for name in received})
        return RecordDict({key: arrays, "metrics": _metrics("train", logs, self._count(*self._training))})

    def _evaluate(self, message: Message, context: Context, mods: Mods) -> Message:
        self._receive(message.content, context, noisy=mods.may_protect or bool(self.privacy))
        privacy = mods.privacy if self.privacy is None else self.privacy
        if privacy is None and mods.may_protect:
            _logger.warning("A mod may be for privacy, so evaluation has noise. Client(privacy=...) says if it is.")
            privacy = Privacy()
        x, y = self._validation
        is_stream = y is None and feeding.is_stream(x)
        if not privacy:
            batch_size = None if is_stream else self._options.get("batch_size")
            logs = self.model.evaluate(x, y, batch_size=batch_size, verbose=False)
        elif self.local_statistics and self.model.statistic_names:
            logs = {}  # Through local statistics one example affects every loss, which the noise would not cover.
        else:
            session = self.model._compiled("evaluate")
            singly = not is_stream and session.network.any_batch
            batches = self._batches(x, y, 1 if singly else None)
            # So it does through the padded sizes or a carried state. An objective may have no loss for one example.
            is_linked = isinstance(batches, Bucketed) or session.setup.carry or isinstance(session, ObjectiveSession)
            logs = {} if is_linked else noisy_logs(session, batches, privacy)
        metrics = _metrics("eval", logs, 1 if privacy else self._count(x, y))
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    def _batches(self, x: Any, y: Any, batch_size: int | None = None) -> Batches:
        session = self.model._compiled("Client")
        return feeding.labelled_batches(session, x, y, metadata=self.model.metadata, batch_size=batch_size)

    def _count(self, x: Any, y: Any) -> int:
        """The number of examples."""
        if isinstance(x, Dataset):
            return len(x)
        if isinstance(batches := self._batches(x, y), Indexed):
            return batches.count
        session = self.model._compiled("Client")
        return sum(session.check(*batch).types.size for batch in batches.epoch())

    def _receive(self, content: RecordDict, context: Context, *, noisy: bool) -> tuple[str, list[str]]:
        """Take the message's weights, and return their record's key and their names."""
        if len(content.array_records) != 1:
            raise _Refusal(f"message: expected one ArrayRecord, got {len(content.array_records)}")
        [(key, arrays)] = content.array_records.items()
        like = shared_weights(self.model, self.local_statistics)
        try:
            weights = checked(arrays, like, self.model.variance_names, noisy=noisy)
        except ValueError as error:
            raise _Refusal(error) from error
        own = context.state.array_records.get(_STATISTICS, ArrayRecord())
        self.model.set_weights(weights | {name: array.numpy() for name, array in own.items()})
        return key, list(weights)


def client_app(make_client: Callable[[Context], Client], *, mods: list[Any] | None = None) -> ClientApp:
    """A ClientApp that trains and evaluates the `Client` that `make_client` builds for each task.

    Example:
        >>> app = client_app(lambda context: Client(load_model(), ImageFolder(context.node_config["photos"])))

    Args:
        mods: Flower's mods, such as those for differential privacy. They wrap training alone.

    Raises:
        ValueError: For the mods of secure aggregation, which is not supported, and others of Flower's old API.
    """
    app, chain = ClientApp(), Mods(mods or ())

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return _answer(message, lambda: make_client(context)._train(message, context, chain), private=chain.may_protect)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return _answer(
            message, lambda: make_client(context)._evaluate(message, context, chain), private=chain.may_protect
        )

    return app


def _adopt_preprocessing(model: Model, data: Dataset) -> None:
    """Record the bound data's preprocessing as `fit` does, since an evaluation round's process never fits."""
    if "classes" in data.metadata and "classes" not in model.metadata:
        raise ValueError(
            "classes: each device would number its own. Set model.metadata['classes'] to the federation's."
        )
    if data.fitted_to().metadata != data.metadata:
        raise ValueError(
            "standardize: each device would find its own scales. "
            "Set 'mean' and 'std' in model.metadata['table'] to the federation's."
        )
    if "columns" in data.metadata.get("table", {}) and "columns" not in model.metadata.get("table", {}):
        _logger.warning(
            "Columns go by their order here. To match them by name, set model.metadata['table']['columns']."
        )
    model.metadata.update(data.metadata)


def _answer(message: Message, work: Callable[[], Message], *, private: bool) -> Message:
    """The reply of `work`, or an error reply. With `private`, that does not even name the exception's type."""
    try:
        return work()
    except _Refusal as refusal:
        _logger.error("Refused the server's message: %s", refusal)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(refusal)), reply_to=message)
    except Exception as error:
        # Flower would send the error's text, which may quote the names and contents of private files.
        _logger.exception("The task failed")
        reason = f"{'The task failed' if private else type(error).__name__}; the device's log has the details"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _metrics(prefix: str, logs: Mapping[str, Any], count: int) -> MetricRecord:
    return MetricRecord({**{f"{prefix}_{name}": value for name, value in scalars(logs).items()}, EXAMPLE_COUNT: count})


def _array_bytes(content: RecordDict) -> list[dict[str, bytes]]:
    return [{name: array.data for name, array in record.items()} for record in content.array_records.values()]


def _withhold(content: RecordDict, names: list[str]) -> None:
    """Take the logs out of a reply, and give it the weight 1. What a mod has added, such as its norm bit, stays."""
    for record in content.metric_records.values():
        for name in names:
            record.pop(name, None)
        record[EXAMPLE_COUNT] = 1
