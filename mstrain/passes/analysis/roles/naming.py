"""What a stored tensor's name tells of its role."""

import re

_LAYER_WORDS = {"weight", "weights", "w", "bias", "b", "gamma", "beta"}
_LEARNT_WORDS = _LAYER_WORDS | {
    *("alpha", "gain", "scale", "shift", "slope", "temperature", "kernel"),
    *("embed", "embedding", "embeddings", "emb", "pos", "token", "tokens", "query", "queries"),
}
_STATISTIC_WORDS = {"mean", "means", "std", "stds", "stddev", "istd", "var", "variance"}
_DETECTOR_WORDS = {"anchor", "anchors", "stride", "strides"}
_FIXED_WORDS = _DETECTOR_WORDS | {"mask", "window", "grid", "eps", "epsilon", "zeros", "ones", "full"}
_FIXED_PAIRS = (["inv", "freq"], ["embed", "scale"], ["lifted", "tensor"])
# Parameters of published models that start as formulas: the decays of S4 and Mamba, and the mixes of RWKV.
_STARTS_AS_FORMULA = re.compile(r"(^|[./])(a_log|log_a\w*|time_(mix|maa|decay|first)\w*)$", re.IGNORECASE)
_MODULE_PATH = re.compile(r"(\w+\.)+[A-Za-z_]\w*")


def _words(name: str) -> list[str]:
    """The words of the last part of a path: "blocks.0.LayerScale_2" gives "layer" and "scale"."""
    if name.startswith("onnx::"):  # The TorchScript exporter names a tensor after the op that reads it.
        return []
    parts = [part for part in re.split(r"[./:]", name) if not part.isdigit()]
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", parts[-1] if parts else "")]


def is_module_path(name: str) -> bool:
    """Whether a name is one that a module gives to what it holds, such as "blocks.0.gamma"."""
    return bool(_MODULE_PATH.fullmatch(name))


def is_given_name(name: str) -> bool:
    """Whether a person chose a name, rather than a program that numbers its values."""
    return is_module_path(name) or (name.isidentifier() and not re.search(r"(_\d+|^constant|_default)$", name))


def names_a_layer_weight(name: str) -> bool:
    """Whether a name is that of a layer's weight or bias, which may well start as a formula."""
    return not _LAYER_WORDS.isdisjoint(_words(name)) or bool(_STARTS_AS_FORMULA.search(name))


def names_something_learnt(name: str) -> bool:
    return not _LEARNT_WORDS.isdisjoint(_words(name)) and not names_something_fixed(name)


def is_path_of_a_weight(name: str) -> bool:
    return is_module_path(name) and names_something_learnt(name)


def names_a_running_statistic(name: str) -> bool:
    return names_a_statistic(name) and not {"running", "moving"}.isdisjoint(_words(name))


def names_a_statistic(name: str) -> bool:
    """A mean or a deviation. One that is learnt is held as its logarithm."""
    words = _words(name)
    return bool(words) and words[-1] in _STATISTIC_WORDS and "log" not in words


def names_a_detector_table(name: str) -> bool:
    words = _words(name.removesuffix("_grid"))
    return bool(words) and words[-1] in _DETECTOR_WORDS


def names_something_fixed(name: str) -> bool:
    words = _words(name)
    return bool(words) and (words[-1] in _FIXED_WORDS or words[-2:] in _FIXED_PAIRS)
