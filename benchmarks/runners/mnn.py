"""MNN's Python training API. It has no AdamW, so Adam stands in.

Do not import MNN.tools: its log module pip-installs a package and uploads usage logs.
"""

import json

import MNN
import numpy as np

from benchmarks.job import Job, Subject
from benchmarks.workloads import CLASSES, MOMENTUM

# The MNN.expr wrappers insert casts that have no gradient, which silently stops training.
F = MNN.expr._F


def const(a):
    return F.const(a, list(a.shape), F.NCHW, F.float if a.dtype == np.float32 else F.int)


def nchw(x):
    return F.convert(x, F.NCHW)


def conv(x, kernel, bias=None, *, strides, pads, group, **_):
    if bias is None:
        bias = const(np.zeros(kernel.shape[0], np.float32))
    # MNN lists width first.
    return F.conv2d(F.convert(x, F.NC4HW4), kernel, bias, strides[::-1], pads[1::-1], [1, 1], group, F.CAFFE)


def max_pool(x, *, kernel_shape, strides, pads, **_):
    if any(pads):  # MNN's own padding rounds up. This always follows a ReLU, so zeros are right.
        x = F.convert(F.pad(nchw(x), const(np.int32([0] * 4 + pads)), F.CONSTANT), F.NC4HW4)
    return F.max_pool(x, kernel_shape, strides)


def eval_batch_norm(x, weight, bias, mean, var):
    scale = weight * F.rsqrt(var + 1e-5)
    y = nchw(x) * F.reshape(scale, [1, -1, 1, 1]) + F.reshape(bias - mean * scale, [1, -1, 1, 1])
    return F.convert(y, F.NC4HW4)


OPS = {
    "Conv": conv,
    "MaxPool": max_pool,
    "BatchNormalization": lambda *a, **_: eval_batch_norm(*a),
    "Relu": F.relu,
    "Constant": lambda value: None,  # only Clip's bounds
    "Clip": lambda x, *_: F.relu6(x),
    "Add": F.add,
    "GlobalAveragePool": lambda x: F.reduce_mean(nchw(x), [2, 3]),
    "Flatten": lambda x, **_: F.reshape(nchw(x), [0, -1]),
    "Gemm": lambda x, kernel, bias, **_: F.matmul(x, kernel, False, True) + bias,
}


def transformer(w, ids):
    def dense(x, name):
        return F.matmul(x, w[f"{name}.weight"], False, True) + w[f"{name}.bias"]

    def norm(x, name):
        x = x - F.reduce_mean(x, [1], True)
        return x * F.rsqrt(F.reduce_mean(x * x, [1], True) + 1e-12) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def gelu(x):
        return x * 0.5 * (F.erf(x * 0.5**0.5) + 1.0)

    batch, length = ids.shape
    x = F.gather(w["tokens.weight"], ids) + w["positions"]
    x = norm(F.reshape(x, [-1, 384]), "norm")
    for p in (f"layers.{i}." for i in range(6)):
        q, k, v = (
            F.transpose(F.reshape(dense(x, p + n), [batch, length, 12, 32]), [0, 2, 1, 3])
            for n in ("query", "key", "value")
        )
        attended = F.matmul(F.softmax(F.matmul(q, k, False, True) * 32**-0.5, 3), v, False, False)
        attended = F.reshape(F.transpose(attended, [0, 2, 1, 3]), [-1, 384])
        x = norm(x + dense(attended, p + "out"), p + "norm1")
        x = norm(x + dense(gelu(dense(x, p + "ffn.0")), p + "ffn.2"), p + "norm2")
    return dense(F.reduce_mean(F.reshape(x, [batch, length, 384]), [1]), "head")


def start(job: Job) -> Subject:
    F.lazy_eval(True)
    F.set_thread_number(job.threads)
    graph = json.loads((job.folder / "mnn" / "graph.json").read_text())
    w = {name: const(a) for name, a in np.load(job.folder / "mnn" / "weights.npz").items()}

    module, norms = MNN.nn.Module(), {}
    for op, inputs, output, _ in graph["nodes"]:
        if op == "BatchNormalization" and graph["bn_training"]:  # these own their parameters
            norms[output] = MNN.nn.batch_norm(w[inputs[1]].shape[0], momentum=0.9)
            setattr(module, output, norms[output])
            w.update(dict.fromkeys(inputs[1:]))
    for name in graph["trained"]:
        if w[name] is not None:
            w[name].fix_as_trainable()
            setattr(module, name, w[name])
    module.train(True)
    if job.workload.optimizer == "momentum":
        optimizer = MNN.optim.SGD(module, job.workload.rate, MOMENTUM, 0.0)
    else:
        optimizer = MNN.optim.ADAM(module, job.workload.rate)

    def forward(x):
        if job.name == "minilm":
            return transformer(w, x)
        values = {"x": x, **w}
        for op, inputs, output, attrs in graph["nodes"]:
            xs = [values[i] for i in inputs]
            values[output] = norms[output].forward(xs[0]) if output in norms else OPS[op](*xs, **attrs)
        return values["logits"]

    def step(x, y, read=True):
        loss = MNN.nn.loss.cross_entropy(F.softmax(forward(const(x)), 1), F.one_hot(const(y), CLASSES))
        value = loss.read_as_tuple()[0] if read else None  # evaluation is lazy: this is an extra forward pass
        if not optimizer.step(loss):
            raise RuntimeError("MNN's optimizer.step returned False")
        return value

    data = [(x.astype("int32") if x.dtype == "int64" else x, y.astype("int32")) for x, y in job.batches()]
    return Subject(MNN.version(), step, data, timed_step=lambda x, y: step(x, y, read=False))
