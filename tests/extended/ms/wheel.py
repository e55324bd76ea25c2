"""The tests' end of `lite_server`."""

import json
import subprocess
from pathlib import Path

import numpy as np


class LiteError(Exception):
    pass


class Wheel:
    def __init__(self, python, folder, seconds=60):
        self.folder, self.seconds = Path(folder), seconds
        command = [python, str(Path(__file__).with_name("lite_server.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _call(self, *request):
        log = self.folder / "log"
        print(json.dumps([str(part) for part in (log, self.seconds, *request)]), file=self.process.stdin, flush=True)
        if status := int(self.process.stdout.readline()):
            lines = [line for line in log.read_text(errors="replace").splitlines() if "libnuma" not in line]
            raise LiteError("\n".join([f"status {status}", *lines[:8]]))

    def predict(self, path, *inputs):
        return self.predict_each(path, [inputs])[0]

    def predict_each(self, path, batches, threads=1):
        """The outputs for each batch of inputs, from one model that is resized between them."""
        files = [self.folder / f"arrays{index}.npz" for index in range(len(batches))]
        for file, inputs in zip(files, batches):
            np.savez(file, *inputs)
        self._call("predict", path, threads, *files)
        results = []
        for file in files:
            with np.load(file) as outputs:
                results.append(list(outputs.values()))
        return results

    def convert(self, onnx_path):
        """The path of the `.ms` file that Lite's own converter makes."""
        self._call("convert", onnx_path, Path(onnx_path).with_suffix(""))
        return Path(onnx_path).with_suffix(".ms")

    def close(self):
        self.process.communicate()
