"""PyTorch modules, by way of PyTorch's exporter and the ONNX reader. Importing this package imports `torch`.

| Module | Job |
|---|---|
| `reader` | The stages, from a module to a `ModelFile`. |
| `reference` | Comparing the finished model with the module. |
| `tidying` | Removing the exporter's clutter from the graph. |
| `exporter` | PyTorch's two exporters, and their ONNX under the module's names. |
| `sizes` | Which axes of the inputs are free. |
| `modes` | Which layers are traced in training mode. |
| `custom_functions` | Custom autograd functions, in terms of ordinary ops. |
| `autograd` | What a module does to gradients that its ops do not show. |
| `runs` | Running the module, and putting it back as it was. |
| `interception`, `layers`, `operators` | Keeping what an export loses: dropout, stopped gradients and padding rows. |
| `symbols` | Keeping PyTorch's formulas for sizes short. |
| `interface` | The names of inputs and outputs. |
"""

try:
    import onnxscript  # noqa: F401
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("from_torch needs PyTorch and its ONNX exporter: pip install 'mstrain[torch]'") from error

from mstrain.formats.torch.reader import read_with_reference

__all__ = ["read_with_reference"]
