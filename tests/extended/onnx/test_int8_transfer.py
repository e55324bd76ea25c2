"""The transfer model of the image notebook on Zalando's Fashion-MNIST, exported in int8."""

import os
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from mstrain.data import IdxFile, ImageFolder

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MOBILENET = Path(__file__).parents[3] / "examples" / "mobilenet.py"


def photos(folder):
    source = IdxFile(FASHION / "train-images-idx3-ubyte.gz")
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
        for index, pixels in enumerate(source.take(np.flatnonzero(source.labels == label)[:100])[0]):
            Image.fromarray(pixels).save(folder / str(label) / f"{index}.png")
    return ImageFolder(folder)


@pytest.mark.skipif(not FASHION.exists(), reason=f"{FASHION} is absent")
def test_int8_is_under_a_third_of_the_size_and_loses_under_a_point(tmp_path):
    model = runpy.run_path(str(MOBILENET))["load"](size=128).replace_head(10)
    model.compile("adam", "cross_entropy", learning_rate=0.003)
    model.fit(photos(tmp_path / "photos"), epochs=20, validation_split=0.1, verbose=False)
    reports = [model.export(tmp_path / f"{kind}.onnx", quantize=kind) for kind in (None, "int8")]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(report.path, options) for report in reports]
    test = IdxFile(FASHION / "t10k-images-idx3-ubyte.gz").bind(model.inputs, model.metadata)
    right = np.zeros(2)
    for indices in np.arange(len(test)).reshape(-1, 100):
        x, y = test.take(indices)
        right += [(session.run(None, {model.inputs[0].name: x})[0].argmax(1) == y).sum() for session in sessions]
    print(f"bytes {[report.size for report in reports]}, accuracy {right / len(test)}")
    assert reports[1].size <= 0.3 * reports[0].size
    assert right[1] > right[0] - 0.01 * len(test) > 0.75 * len(test)
