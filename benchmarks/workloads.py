"""What is trained, and on which data. Every runner imports this, so it needs only NumPy."""

from typing import NamedTuple

import numpy as np

CLASSES = 10
VOCABULARY = 30522
MOMENTUM = 0.9
WEIGHT_DECAY = 0.01  # AdamW only


class Workload(NamedTuple):
    """One training job.

    Attributes:
        shape: One example, channels first.
        vocabulary: The number of token ids, if the examples are text.
        trainable: Patterns of the weights that train, under stored BatchNorm statistics; by default all train.
    """

    shape: tuple[int, ...]
    batch: int
    optimizer: str
    rate: float
    vocabulary: int = 0
    trainable: tuple[str, ...] | None = None


TUNED = {
    "mlp": Workload((784,), 32, "adam", 1e-3),
    "lenet": Workload((1, 32, 32), 32, "momentum", 1e-2),
    "resnet20": Workload((3, 32, 32), 32, "momentum", 1e-2),
    "mobilenetv2": Workload((3, 96, 96), 16, "momentum", 1e-3),
    "dscnn": Workload((1, 49, 10), 32, "adam", 1e-3),
    "resnet18_tail": Workload((3, 128, 128), 16, "momentum", 1e-3, trainable=("layer4.*", "head.*")),
    "minilm": Workload((64,), 8, "adamw", 2e-5, VOCABULARY),
}
FAMILIES = {
    "vgg": Workload((3, 28, 28), 128, "momentum", 1e-3),
    "bottleneck": Workload((3, 75, 75), 1, "momentum", 1e-4),
    "efficientnet": Workload((3, 80, 60), 12, "adam", 1e-3),
    "densenet": Workload((3, 40, 40), 7, "momentum", 1e-2),
    "convnext": Workload((3, 56, 56), 10, "adamw", 1e-4),
    "conv1d": Workload((9, 250), 48, "adam", 1e-3),
    "vit": Workload((3, 48, 48), 20, "adamw", 1e-4),
    "gpt": Workload((50,), 3, "adamw", 1e-4, 5003),
    "tabular": Workload((93,), 100, "adam", 1e-3),
}
UNTUNED = {
    "alexnet": Workload((3, 43, 43), 128, "momentum", 1e-3),
    "squeezenet": Workload((3, 111, 111), 5, "adam", 1e-4),
    "inception": Workload((3, 67, 51), 24, "momentum", 1e-2),
    "mobilenetv1": Workload((3, 150, 150), 1, "momentum", 1e-4),
    "mixer": Workload((3, 42, 42), 33, "adamw", 1e-4),
    "crnn": Workload((1, 20, 100), 17, "adam", 1e-3),
    "textcnn": Workload((83,), 64, "adam", 1e-3, 9001),
}
WORKLOADS = TUNED | FAMILIES | UNTUNED


def batches(name: str, count: int = 4) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return fixed batches with a class signal plus noise, so that the loss can fall."""
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    y = rng.integers(CLASSES, size=(count, workload.batch))
    if workload.vocabulary:
        x = rng.integers(workload.vocabulary, size=y.shape + workload.shape)
        x[..., ::4] = y[..., None]
        return list(zip(x, y))
    means = rng.standard_normal((CLASSES, *workload.shape), dtype=np.float32)
    return list(zip(means[y] + rng.standard_normal(y.shape + workload.shape, dtype=np.float32), y))
