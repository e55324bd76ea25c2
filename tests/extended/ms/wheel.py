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

    def predict(self, path, *inputs, threads=1):
        np.savez(self.folder / "inputs.npz", *inputs)
        self._call("predict", path, self.folder / "inputs.npz", self.folder / "outputs.npz", threads)
        with np.load(self.folder / "outputs.npz") as outputs:
            return list(outputs.values())

    def convert(self, onnx_path):
        """The path of the `.ms` file that Lite's own converter makes."""
        self._call("convert", onnx_path, Path(onnx_path).with_suffix(""))
        return Path(onnx_path).with_suffix(".ms")

    def close(self):
        self.process.communicate()
