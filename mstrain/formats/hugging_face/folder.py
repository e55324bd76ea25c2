"""The files of a model's folder, on disk or on the Hugging Face Hub."""

import importlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

import numpy as np

from mstrain import files
from mstrain.errors import ModelError
from mstrain.formats import HUB_SCHEME
from mstrain.formats.checking import json_object
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.hugging_face.tensor_files import read_tensors, write_tensors
from mstrain.graph import limits

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PATIENCE_SECONDS = 20
_ADDRESS = re.compile(r"(?P<repository>[\w.-]+(/[\w.-]+)?)(@(?P<revision>[\w./-]+))?/?")


def library(name: str) -> ModuleType:
    """One of the libraries of the extra `text`."""
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ModelError(f"this needs {name}: pip install 'mstrain[text]'") from error
    if name == "tokenizers" and not module.__version__.startswith("0."):
        raise ModelError(f"this needs a tokenizers before 1, not {module.__version__}: pip install 'mstrain[text]'")
    return module


class Folder:
    """A folder on disk.

    Attributes:
        name: Its path, or its repository.
        kept: The contents of the files that have been read, other than weights, by their paths in the folder.
    """

    def __init__(self, root: Path) -> None:
        self.name, self._root = str(root), root
        self.kept: dict[str, bytes] = {}

    def path(self, name: str) -> Path | None:
        """Where a file is, if the folder has it. It may be a link, as in the Hub's cache."""
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or set(name) & set("\\:\0") or len(name) > 200:
            raise ModelError(f"expected the name of a file inside the folder, got {name!r:.200}")
        return self._find(str(relative))

    def _find(self, name: str) -> Path | None:
        return path if (path := self._root / name).is_file() else None

    def text(self, name: str, most_bytes: int = limits.HEADER_BYTES) -> str | None:
        if not (path := self.path(name)):
            return None
        if (size := path.stat().st_size) > most_bytes:
            raise ModelError(f"{name} has {size} bytes, past the limit of {most_bytes}")
        self.kept[name] = path.read_bytes()
        try:
            return self.kept[name].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{name} is not UTF-8 text: {error}") from error

    def settings(self, name: str) -> Settings:
        """Those of a JSON file, which are empty if it is absent."""
        text = self.text(name)
        return Settings(name, {} if text is None else json_object(text, name))

    def tensors(self, within: str = "") -> dict[str, np.ndarray]:
        """The weights in one file or in shards, mapped. `within` is empty or a subfolder with its slash."""
        if path := self.path(within + WEIGHTS):
            return read_tensors(path)
        if not self.path(within + _INDEX):
            raise ModelError(
                f"it has no {within}{WEIGHTS}. Weights in pickles, such as pytorch_model.bin, are not read, since "
                "those can run code. Load them with Transformers, and save them again with save_pretrained."
            )
        places = self.settings(within + _INDEX).section("weight_map")
        del self.kept[within + _INDEX]
        shards: dict[str, dict[str, np.ndarray]] = {}
        tensors = {}
        for name in places.values:
            if (shard := within + places.text(name)) not in shards:
                if not (path := self.path(shard)):
                    raise ModelError(f"the shard {shard!r}, which {_INDEX} names, is missing")
                shards[shard] = read_tensors(path)
            if name not in shards[shard]:
                raise ModelError(f"{shard} lacks the tensor {name!r}, which {_INDEX} places there")
            tensors[name] = shards[shard][name]
        return tensors


class HubFolder(Folder):
    """A repository at "hf://org/name" or "hf://org/name@revision". Only the files that are read are downloaded.

    They all come from one commit. Where the Hub cannot be asked, the repository is what its library's cache has of it.
    """

    def __init__(self, address: str) -> None:
        if not (parts := _ADDRESS.fullmatch(address.removeprefix(HUB_SCHEME))):
            raise ModelError(f"expected an address such as {HUB_SCHEME}org/name or {HUB_SCHEME}org/name@revision")
        super().__init__(Path())
        self._hub, (self.name, self._revision) = library("huggingface_hub"), parts.group("repository", "revision")
        self._listed: set[str] | None = None
        try:
            listing = self._hub.model_info(self.name, revision=self._revision, timeout=_PATIENCE_SECONDS)
            self._listed = {file.rfilename for file in listing.siblings or ()}
        except (
            Exception
        ) as error:  # Those of the HTTP client that this release of the library uses have no common base.
            if not any(map(self._find, (CONFIG, ADAPTER_CONFIG))):
                raise ModelError(f"it is not in the cache, and could not be downloaded: {error}") from error

    def _find(self, name: str) -> Path | None:
        if self._listed is None:
            cached = self._hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            return Path(cached) if isinstance(cached, str) else None
        if name not in self._listed:
            return None
        try:
            path = Path(self._hub.hf_hub_download(self.name, name, revision=self._revision))
        except Exception as error:
            raise ModelError(f"{name} could not be downloaded: {error}") from error
        # The cache names its folders after commits.
        self._revision = path.parents[name.count("/")].name
        return path


def open_folder(source: str | Path) -> Folder:
    is_remote = isinstance(source, str) and source.startswith(HUB_SCHEME)
    return HubFolder(str(source)) if is_remote else Folder(Path(source))


def json_bytes(values: Mapping[str, Any]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def write_folder(
    root: Path, contents: Mapping[str, bytes | Mapping[str, np.ndarray]], misleading: Iterable[str] = ()
) -> tuple[Path, ...]:
    """Write files of bytes or of tensors. None takes its place before all are whole, and other files stay.

    Args:
        misleading: The files that would change the result if they were left there from another model.
    """
    if stale := [name for name in misleading if name not in contents and (root / name).exists()]:
        raise ModelError(f"it holds the {stale[0]} of another model. Remove that, or choose another folder.")
    paths = tuple(root / name for name in contents)
    new_folders = sorted({folder for path in paths for folder in path.parents if not folder.exists()})
    try:
        for folder in new_folders:
            folder.mkdir()
        with ExitStack() as stack:
            for path, data in zip(paths, contents.values()):
                file = stack.enter_context(files.replacing(path))
                if isinstance(data, bytes):
                    file.write(data)
                else:
                    write_tensors(file, data)
                file.flush()
    except BaseException:
        for folder in reversed(new_folders):
            with suppress(OSError):
                folder.rmdir()
        raise
    return paths
