"""A federation in one process, without a network."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict

import mstrain
from mstrain import federated

EXAMPLES = Path(__file__).parents[3] / "examples"
X = np.random.default_rng(0).random((40, 8, 8, 1), np.float32)
Y = np.arange(40) % 10
PARTS = {1: slice(10), 2: slice(10, 40), 3: slice(10)}


def compiled(head=None, optimizer="sgd", **options):
    model = mstrain.Model.load(EXAMPLES / "digits.ms")
    model = model.replace_head(head) if head else model
    rate = 0.01 if isinstance(optimizer, str) else None
    model.compile(optimizer, "cross_entropy", learning_rate=rate, metrics=["accuracy", "confusion_matrix"], **options)
    return model


def context(node=1):
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


def request(arrays, kind="train", **config):
    return Message(RecordDict({"arrays": arrays, "config": ConfigRecord(config)}), 1, kind)


def contents(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def grid(tamper=lambda node, reply: None, nodes=(1, 2), mods=None, **options):
    """Nodes that build their model anew for each task, as Flower's processes do."""
    app = federated.client_app(
        lambda c: federated.Client(compiled(), X[PARTS[c.node_id]], Y[PARTS[c.node_id]], **options), mods=mods
    )
    contexts = {node: context(node) for node in nodes}

    def answer(message):
        reply = app(message, contexts[message.metadata.dst_node_id])
        assert not reply.has_error(), reply.error
        tamper(message.metadata.dst_node_id, reply)
        return reply

    return SimpleNamespace(
        get_node_ids=lambda: list(nodes), send_and_receive=lambda messages, timeout: list(map(answer, messages))
    )
