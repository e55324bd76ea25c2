"""The Flower app: what each device runs, and what the server runs."""

from flwr.app import ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import mstrain
from mstrain import federated
from mstrain.data import NumpyFile


def load_model(path):
    model = mstrain.Model.load(path)
    # Statistics of a few classes describe no other device's batches, so BatchNorm keeps its stored ones.
    model.compile("sgd", "cross_entropy", learning_rate=0.1, metrics=["accuracy"], freeze_batch_norm=True)
    return model


def make_client(context):
    node = context.node_config
    return federated.Client(
        load_model(node["model"]), NumpyFile(node["train"]), validation_data=NumpyFile(node["test"])
    )


client = federated.client_app(make_client)
server = ServerApp()


@server.main()
def main(grid, context):
    config = context.run_config
    model = load_model(config["model"])
    result = federated.Screened(FedAvg(), model).start(
        grid,
        federated.get_arrays(model),
        num_rounds=config["rounds"],
        timeout=config["round-timeout"],
        train_config=ConfigRecord({"local-epochs": config["local-epochs"]}),
    )
    federated.set_arrays(model, result.arrays)
    model.export(config["out"])
