"""Federated training with Flower's Message API. Needs the extra `flower`."""

try:
    import flwr  # noqa: F401
except ImportError as error:
    raise ImportError("Federated training needs Flower: pip install 'mstrain[flower]'") from error

from mstrain.federated.client import Client, client_app
from mstrain.federated.privacy import Privacy
from mstrain.federated.screening import Screened
from mstrain.federated.weights import get_arrays, set_arrays

__all__ = ["Client", "Privacy", "Screened", "client_app", "get_arrays", "set_arrays"]
