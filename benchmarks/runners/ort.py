"""ONNX Runtime's on-device training. Its SGD has no momentum, so there it does slightly less work than the others."""

import sys
import types
from importlib.util import find_spec
from pathlib import Path

from benchmarks.job import Job, Subject


def start(job: Job) -> Subject:
    # onnxruntime/training/__init__.py imports torch and onnx, which training does not use and a device would not
    # have. Skip that file, so that they are not billed to ONNX Runtime.
    sys.modules["torch"] = sys.modules["onnx"] = None
    sys.modules["onnxruntime.training"] = package = types.ModuleType("onnxruntime.training")
    package.__path__ = [str(Path(find_spec("onnxruntime").origin).parent / "training")]
    import onnxruntime
    from onnxruntime.training.api import CheckpointState, Module, Optimizer

    folder, options = job.folder / "ort", onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    module = Module(folder / "training_model.onnx", state, session_options=options)
    optimizer = Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(job.workload.rate)

    def step(x, y):
        loss = module(x, y)
        optimizer.step()
        module.lazy_reset_grad()
        return float(loss)

    return Subject(onnxruntime.__version__, step, job.batches())
