"""ONNX Runtime's inference, with all its optimisations. Modes: "predict", "int8" and "call"."""

import onnxruntime

from benchmarks.job import Job, Subject


def start(job: Job) -> Subject:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(job.onnx, options)
    return job.predictor(onnxruntime.__version__, lambda x: session.run(None, {"x": x})[0])
