"""Keeping a device's bad update out of the shared model."""

import logging
from collections import Counter
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import Strategy

from mstrain import Model, checks
from mstrain.federated.client import EXAMPLE_COUNT
from mstrain.federated.weights import checked, with_positive_variances

_ADDING_NOISE = (
    strategies.DifferentialPrivacyClientSideAdaptiveClipping,
    strategies.DifferentialPrivacyClientSideFixedClipping,
    strategies.DifferentialPrivacyServerSideAdaptiveClipping,
    strategies.DifferentialPrivacyServerSideFixedClipping,
)

_logger = logging.getLogger(__name__)


class Screened(Strategy):
    """A Flower strategy that sees only replies with the right names and shapes and with possible values.

    A stock strategy averages whatever arrives, so one device's NaN would end the federation.

    Args:
        model: The compiled model, which tells the variances.
    """

    def __init__(self, strategy: Strategy, model: Model) -> None:
        self.strategy = checks.instance("strategy", strategy, Strategy, "a strategy of flwr.serverapp.strategy")
        self._variances = model.variance_names
        self._sent: dict[str, np.ndarray] = {}

    def summary(self) -> None:
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = {name: array.numpy().astype("float32") for name, array in arrays.items()}
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        arrays, metrics = self.strategy.aggregate_train(server_round, self._screen(replies, array_records=1))
        if arrays is not None and _adds_noise(self.strategy):
            arrays = with_positive_variances(arrays, self._variances)
        try:
            if arrays is not None:
                checked(arrays, self._sent, self._variances)
        except ValueError as error:
            # No device would take such a result, in this round or a later one.
            _logger.error("Round %d changes nothing, as the strategy's result is unusable: %s", server_round, error)
            return None, metrics
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, self._screen(replies, array_records=0))

    def _screen(self, replies: Iterable[Message], array_records: int) -> list[Message]:
        replies = list(replies)
        # Stock strategies end the run if replies differ in their keys.
        forms = Counter(_form(reply.content) for reply in replies if not reply.has_error())
        passed = []
        for reply in replies:
            try:
                if not reply.has_error():
                    self._check(reply.content, array_records, forms.most_common(1)[0][0])
                passed.append(reply)
            except (TypeError, ValueError) as error:
                _logger.warning("Left out the reply of node %s: %s", reply.metadata.src_node_id, error)
        return passed

    def _check(self, content: RecordDict, array_records: int, form: frozenset[object]) -> None:
        arrays, metrics = list(content.array_records.values()), list(content.metric_records.values())
        if (len(arrays), len(metrics)) != (array_records, 1) or _form(content) != form:
            raise ValueError("expected the records and metrics that most nodes sent")
        checks.number(EXAMPLE_COUNT, metrics[0].get(EXAMPLE_COUNT), minimum=1, maximum=2**53)
        for record in arrays:
            checked(record, self._sent, self._variances)


def _adds_noise(strategy: object) -> bool:
    """Whether the strategy, or one that it wraps, adds noise to its result."""
    return isinstance(strategy, _ADDING_NOISE) or (hasattr(strategy, "strategy") and _adds_noise(strategy.strategy))


def _form(content: RecordDict) -> frozenset[object]:
    """The names of a reply's records, and the name and shape of each of its metrics."""
    metrics = [(name, np.shape(value)) for record in content.metric_records.values() for name, value in record.items()]
    return frozenset([*content, *metrics])
