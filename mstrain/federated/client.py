"""A model and a device's data as a Flower ClientApp."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from mstrain import Model, checks
from mstrain.callbacks.base import scalars
from mstrain.data import Dataset
from mstrain.data.batches import Stream
from mstrain.federated.proximal import Proximal
from mstrain.federated.weights import as_record, checked, shared_weights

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
        **options: Any,
    ) -> None:
        self.model = checks.instance("model", model, Model, "a Model")
        self.local_statistics = checks.flag("local_statistics", local_statistics)
        for name in sorted(options.keys() & _NOT_PER_ROUND):
            raise TypeError(f"{name}: a federated round does not take it. {_NOT_PER_ROUND[name]}")
        if validation_data is None:
            validation_data = (x, y)
        self._training, self._options = (x, y), options
        self._validation = validation_data if isinstance(validation_data, tuple) else (validation_data, None)
        if len(self._validation) != 2:
            raise ValueError(
                f"validation_data: expected (x, y), a loader or batches, got {len(self._validation)} items"
            )
        for name, data in (("x", x), ("validation_data", self._validation[0])):
            if isinstance(data, Iterator):
                raise ValueError(
                    f"{name}: a round also counts the batches, which an iterator gives once. Pass a re-iterable."
                )
        if isinstance(x, Dataset):
            _adopt_preprocessing(model, x)

    def train(self, message: Message, context: Context) -> Message:
        """Train from the message's weights, and reply with the new ones, the last epoch's logs and the example count."""
        return _answer(message, partial(self._train, message.content, context))

    def evaluate(self, message: Message, context: Context) -> Message:
        """Evaluate the message's weights, and reply with the loss, the metrics and the example count."""
        return _answer(message, partial(self._evaluate, message.content, context))

    def _train(self, content: RecordDict, context: Context) -> RecordDict:
        config = {name: value for record in content.config_records.values() for name, value in record.items()}
        options = {"verbose": False, **self._options}
        try:
            options["epochs"] = checks.integer(
                "local-epochs", config.get("local-epochs", options.get("epochs", 1)), minimum=1
            )
            # Every round runs in a new process, whose model counts from 0 and would repeat its order and dropout.
            options["seed"] = options.get("seed", 0) + checks.integer(
                "server-round", config.get("server-round", 0), minimum=0
            )
            pull = checks.number("proximal-mu", config.get("proximal-mu", 0), minimum=0)
            rate = checks.number("lr", config["lr"], minimum=0) if "lr" in config else None
        except (TypeError, ValueError) as error:
            raise _Refusal(error) from error
        key, received = self._receive(content, context)
        if rate is not None:
            self.model.learning_rate = rate
        if pull:
            options["callbacks"] = [*options.get("callbacks", ()), Proximal(pull)]
        history = self.model.fit(*self._training, **options)
        weights = self.model.get_weights()
        if self.local_statistics:
            context.state[_STATISTICS] = as_record({name: weights[name] for name in self.model.statistic_names})
        logs = {name: values[-1] for name, values in history.items()}
        # Some strategies pair arrays by position, so the server's order is kept.
        arrays = as_record({name: weights[name] for name in received})
        return RecordDict({key: arrays, "metrics": _metrics("train", logs, self._count(*self._training))})

    def _evaluate(self, content: RecordDict, context: Context) -> RecordDict:
        self._receive(content, context)
        logs = self.model.evaluate(*self._validation, batch_size=self._evaluation_batch_size(), verbose=False)
        return RecordDict({"metrics": _metrics("eval", logs, self._count(*self._validation))})

    def _evaluation_batch_size(self) -> int | None:
        x, y = self._validation
        return self._options.get("batch_size") if y is not None or isinstance(x, Dataset) else None

    def _count(self, x: Any, y: Any) -> int:
        """The number of examples."""
        if y is None:
            return (
                len(x) if isinstance(x, Dataset) else sum(self._count(batch.x, batch.y) for batch in Stream(x).epoch())
            )
        if isinstance(x, Mapping):
            return len(next(iter(x.values())))
        return len(x[0] if isinstance(x, tuple) or len(self.model.inputs) > 1 else x)

    def _receive(self, content: RecordDict, context: Context) -> tuple[str, list[str]]:
        """Take the message's weights, and return their record's key and their names."""
        if len(content.array_records) != 1:
            raise _Refusal(f"message: expected one ArrayRecord, got {len(content.array_records)}")
        [(key, arrays)] = content.array_records.items()
        like = shared_weights(self.model, self.local_statistics)
        try:
            weights = checked(arrays, like, self.model.variance_names)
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
        mods: Flower's mods, such as those for differential privacy.
    """
    app = ClientApp(mods=mods)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return _answer(message, lambda: make_client(context)._train(message.content, context))

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return _answer(message, lambda: make_client(context)._evaluate(message.content, context))

    return app


def _adopt_preprocessing(model: Model, data: Dataset) -> None:
    """Record the loader's preprocessing as `fit` does, since an evaluation round's process never fits."""
    bound = data.bind(model.inputs, model.metadata)
    if "classes" in bound.metadata and "classes" not in model.metadata:
        raise ValueError(
            "classes: each device would number its own. Set model.metadata['classes'] to the federation's."
        )
    if bound.fitted_to().metadata != bound.metadata:
        raise ValueError(
            "standardize: each device would find its own scales. "
            "Set 'mean' and 'std' in model.metadata['table'] to the federation's."
        )
    model.metadata.update(bound.metadata)


def _answer(message: Message, work: Callable[[], RecordDict]) -> Message:
    try:
        return Message(work(), reply_to=message)
    except _Refusal as refusal:
        _logger.error("Refused the server's message: %s", refusal)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(refusal)), reply_to=message)
    except Exception as error:
        # Flower would send the error's text, which may quote the names and contents of private files.
        _logger.exception("The task failed")
        reason = f"{type(error).__name__}; the device's log has the details"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _metrics(prefix: str, logs: Mapping[str, Any], count: int) -> MetricRecord:
    return MetricRecord({**{f"{prefix}_{name}": value for name, value in scalars(logs).items()}, EXAMPLE_COUNT: count})
