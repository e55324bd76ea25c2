"""What `train` writes: a model, or its adapters alone."""

import os
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from mstrain import Model
from mstrain.formats import ADAPTER_MODULES, SUFFIXES


class Destination(NamedTuple):
    """The `--out` of `train`."""

    path: str
    is_adapter: bool

    @classmethod
    def of(cls, options: Namespace, *, has_new_head: bool) -> "Destination":
        """With `--lora` it is the adapters, unless they are to be merged, or would be of no use without the rest."""
        if options.merge and options.lora is None:
            raise ValueError("merge: it applies to the adapters of --lora")
        holds_adapters = cls(options.out, False).suffix in ADAPTER_MODULES
        return cls(options.out, options.lora is not None and holds_adapters and not options.merge and not has_new_head)

    @property
    def suffix(self) -> str:
        """Empty for a folder."""
        suffix = Path(self.path).suffix.lower()
        is_folder = self.path.endswith(("/", os.sep)) or (suffix not in SUFFIXES and os.path.isdir(self.path))
        return "" if is_folder else suffix

    @property
    def holds_tokenizer(self) -> bool:
        return not self.suffix or not SUFFIXES[self.suffix].has_graph

    def write(self, model: Model) -> None:
        (model.export_adapter if self.is_adapter else model.export)(self.path)

    def rehearse(self, model: Model, source: str) -> None:
        """Fail now, not after training, if the model cannot be written."""
        path, kind = Path(self.path), "a file" if self.suffix else "a folder"
        if not path.parent.is_dir() or (path.is_dir() if self.suffix else path.is_file()):
            raise ValueError(f"--out: expected {kind} in a folder that exists, got {self.path!r}")
        if self.is_adapter and path.exists() and os.path.exists(source) and path.samefile(source):
            raise ValueError(f"--out: the adapters would replace the model {source}")
        other = "config.json" if self.is_adapter else "adapter_config.json"
        if not self.suffix and (path / other).exists():
            raise ValueError(f"--out: {self.path} holds the {other} of another model. Choose another folder.")
        with (
            tempfile.TemporaryDirectory(prefix=".mstrain-", dir=path.parent) as folder,
            warnings.catch_warnings(action="ignore"),
        ):
            trial = str(Path(folder, path.name if self.suffix else "trial"))
            try:
                self._replace(path=trial).write(model)
            except ValueError as error:
                error.args = (str(error).replace(trial, self.path),)
                raise
