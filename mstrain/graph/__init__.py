"""The one graph form that formats, passes and sessions share."""

# ruff: noqa: F401

from mstrain.graph.builder import Builder, substituted
from mstrain.graph.core import RANDOM_KEY, Graph, Node, Ref, TensorSpec, TensorType, fits
from mstrain.graph.tensors import Quantized, Stored, narrow, narrow_dtype
from mstrain.graph.validation import validate
