"""The layers that decoders and encoders share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, Quantized, Ref, Stored, TensorSpec, validate
from mstrain.graph.tensors import is_worth_keeping_in_16_bits
from mstrain.passes.analysis.roles import Role, TensorRole
from mstrain.passes.attention import AttentionMask, add_attention_mask, add_spelt_attention

INPUT_IDS, ATTENTION_MASK, POSITION_IDS = "input_ids", "attention_mask", "position_ids"
HIDDEN_STATE, LOGITS = "last_hidden_state", "logits"
EXAMPLES, TOKENS = "batch", "sequence"
FLOAT = np.dtype(np.float32)


class LayerBuilder(Builder):
    """A builder of a graph over `INPUT_IDS` and `ATTENTION_MASK`, which takes its weights from a checkpoint by name.

    Attributes:
        used: The names in the checkpoint that have been taken.
        aliases: For a table that is an output layer too, the name of that layer's weight.
        size_limits: The most `TOKENS` that the layers take, if they have a limit.
    """

    def __init__(self, checkpoint: Mapping[str, Stored]) -> None:
        super().__init__([INPUT_IDS, ATTENTION_MASK, POSITION_IDS, HIDDEN_STATE, LOGITS, *checkpoint])
        self.checkpoint = checkpoint
        self.used: set[str] = set()
        self.aliases: dict[str, str] = {}
        self.size_limits: dict[str, int] = {}
        self._masks: dict[tuple[bool, int], AttentionMask | None] = {}

    def weight(self, name: str, *shape: int) -> str:
        """Store a tensor of the checkpoint. A large one of 16-bit floats stays so."""
        if name not in self.checkpoint:
            raise ModelError(f"the configuration calls for the weight {name!r} of shape {shape}, which is missing")
        tensor = self.checkpoint[name]
        if tensor.shape != shape:
            raise ModelError(f"the weight {name!r}: expected shape {shape} from the configuration, got {tensor.shape}")
        if isinstance(tensor, np.ndarray):
            if tensor.dtype.kind in "biu":
                raise ModelError(f"the weight {name!r}: expected floats, got {tensor.dtype}")
            tensor = Quantized.of_floats(tensor) if is_worth_keeping_in_16_bits(tensor) else tensor
        self.used.add(name)
        return self.store(name, tensor)

    def dense(self, x: str, name: str, inputs: int, outputs: int, *, bias: bool = True, output: str = "") -> str:
        operands = [self.weight(f"{name}.weight", outputs, inputs)]
        if bias:
            operands.append(self.weight(f"{name}.bias", outputs))
        return self.add("MatMul", x, *operands, name=name, output=output, transpose_b=True)

    def embedding(self, ids: str, name: str, rows: int, width: int, padding_row: int | None = None) -> str:
        attrs: dict[str, Any] = {} if padding_row is None else {"padding_row": padding_row}
        return self.add("Gather", self.weight(f"{name}.weight", rows, width), ids, name=name, **attrs)

    def word_weights(self, layer: str, table: str | None, rows: int, width: int) -> str:
        """The matrix of a language model's output `layer`: its own, or the weight of the `table` that it is tied to."""
        if table:
            self.aliases[f"{table}.weight"] = f"{layer}.weight"
        return self.weight(f"{table or layer}.weight", rows, width)

    def dropout(self, x: str, rate: float, name: str) -> str:
        return self.add("Dropout", x, name=name, rate=rate) if rate else x

    def scaled(self, x: str, factor: float, name: str = "") -> str:
        return x if factor == 1 else self.add("Mul", x, self.constant(np.float32(factor)), name=name)

    def regrouped(self, x: str, *sizes: int, name: str) -> str:
        """[examples, tokens, *sizes]."""
        return self.add("Reshape", x, name=name, shape=(0, 0, *sizes), copy_zeros=True)

    def positions(self) -> str:
        """`POSITION_IDS`: the count of tokens before each, as a vector for all examples."""
        length = self.add("Gather", self.add("Shape", INPUT_IDS), self.constant(np.int32(1)))
        return self.add("Range", output=POSITION_IDS, start=0, limit=Ref(length), delta=1)

    def attention(
        self,
        query: str,
        key: str,
        value: str,
        *,
        name: str,
        heads: tuple[int, int],
        scale: float,
        dropout: float,
        causal: bool = False,
        window: int = 0,
    ) -> str:
        """One `Attention` node, unless it has dropout, which needs the shares as a value of their own."""
        if not dropout:
            attrs: dict[str, Any] = {"scale": scale, "causal": causal, "window": window}
            return self.add("Attention", query, key, value, ATTENTION_MASK, name=name, **attrs)
        if (causal, window) not in self._masks:
            mask = add_attention_mask(self, INPUT_IDS, INPUT_IDS, ATTENTION_MASK, causal=causal, window=window)
            # Without causality, only an example that is all padding has a query that sees nothing.
            self._masks[causal, window] = mask if causal or not mask else mask._replace(answered="")
        mask = self._masks[causal, window]
        return add_spelt_attention(self, query, key, value, mask, heads=heads, scale=scale, dropout=dropout, name=name)

    def file(self, output: str, *shape: int | str, **fields: Any) -> ModelFile:
        """The model that gives `output`, whose sizes after the examples' are `shape`."""
        inputs = [TensorSpec(name, (EXAMPLES, TOKENS), np.dtype(np.int64)) for name in (INPUT_IDS, ATTENTION_MASK)]
        weight, constant = TensorRole(Role.WEIGHT), TensorRole(Role.CONSTANT, "follows from the configuration")
        floats = (name for name, tensor in self.tensors.items() if tensor.dtype.kind == "f")
        return ModelFile(
            validate(self.graph(inputs, [output])),
            (TensorSpec(output, (EXAMPLES, *shape), FLOAT),),
            roles={name: weight if name in self.used else constant for name in floats},
            aliases=self.aliases,
            keeps_layers=True,
            size_limits=self.size_limits,
            **fields,
        )
