"""Times an epoch of training from a folder of images against the same from arrays."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import mstrain
from mstrain.data import ImageFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a classifier of small images with 10 classes, such as the resnet20 workload")
    parser.add_argument("--images", type=int, default=1280)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    model = mstrain.Model.load(options.model)
    model.compile("momentum", "cross_entropy")

    def epoch(*data: object) -> float:
        start = time.perf_counter()
        model.fit(*data, verbose=False)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        for number, pixels in enumerate(
            np.random.default_rng(0).integers(256, size=(options.images, 32, 32, 3), dtype=np.uint8)
        ):
            Path(folder, str(number % 10)).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(Path(folder, str(number % 10), f"{number}.png"))
        arrays = ImageFolder(folder).bind(model.inputs, {}).take(np.arange(options.images))
        epoch(*arrays)
        # Each folder epoch gets a new loader, so that every image is decoded.
        pairs = [(epoch(*arrays), epoch(ImageFolder(folder))) for _ in range(options.repeats)]
    from_arrays, from_folder = map(statistics.median, zip(*pairs))
    print(f"arrays {from_arrays:.2f} s, folder {from_folder:.2f} s, ratio {from_folder / from_arrays:.2f}")


if __name__ == "__main__":
    main()
