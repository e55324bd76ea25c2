"""Serves the official mindspore-lite wheel, which needs Python 3.7, to the tests.

Each line of standard input is a JSON list: a log file, a time limit, a function and its arguments. The answer is its exit
status. The function runs in a child process, because Lite may abort. What it prints goes to the log.
"""

import json
import os
import signal
import sys
import traceback

import mindspore_lite as mslite
import numpy as np


def predict(model_path, threads, *paths):
    """Replace the inputs in each of the `paths` by their outputs."""
    context = mslite.Context()
    context.target = ["cpu"]
    context.cpu.thread_num = int(threads)
    model = mslite.Model()
    model.build_from_file(model_path, mslite.ModelType.MINDIR_LITE, context)
    for path in paths:
        with np.load(path) as given:
            arrays = [np.ascontiguousarray(array) for array in given.values()]
        shapes = [list(array.shape) for array in arrays]
        if any(tensor.shape != shape and tensor.element_num != 1 for tensor, shape in zip(model.get_inputs(), shapes)):
            model.resize(model.get_inputs(), shapes)
        inputs = model.get_inputs()
        for tensor, array in zip(inputs, arrays):
            tensor.set_data_from_numpy(array)
        np.savez(path, *(np.array(tensor.get_data_to_numpy()) for tensor in model.predict(inputs)))


def convert(onnx_path, stem):
    converter = mslite.Converter()
    converter.save_type = mslite.ModelType.MINDIR_LITE
    converter.convert(mslite.FmkType.ONNX, onnx_path, stem)


def serve():
    for line in sys.stdin:
        log, seconds, function, *arguments = json.loads(line)
        if not os.fork():
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            signal.alarm(int(seconds))
            try:
                {"predict": predict, "convert": convert}[function](*arguments)
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.wait()[1], flush=True)


if __name__ == "__main__":
    serve()
