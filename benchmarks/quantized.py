"""LoRA over frozen weights in fewer bits, beside float32: python -m benchmarks.quantized [ROWS...]

The model is 48 dense layers of 1024x1024. Each measurement runs in a process of its own, with an empty compile cache.
The memory that a model adds is what its process takes beyond one that does the same with a tiny model.
"""

import logging
import statistics
import sys
import tempfile
import time

import numpy as np

from benchmarks.process import apart, megabytes, serve_call

LAYERS, WIDTH, STEPS = 48, 1024, 7
VARIANTS = [("float32", None), ("float16", None), ("int8", None), ("4-bit", None), ("4-bit", "32MB")]
"""The weights, and a memory budget."""


def dense_model(layers: int, width: int):
    from onnx import TensorProto, helper, numpy_helper

    rng, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(layers):
        weight = rng.standard_normal((width, width), np.float32) * np.float32((2 / width) ** 0.5)
        weights.append(numpy_helper.from_array(weight, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"y{layer}"]))
        nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, ["N", width]) for layer in (0, layers))
    graph = helper.make_graph(nodes, "dense", [x], [y], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def write_files(folder: str) -> None:
    """Float16 and int8 are mstrain's exports. The 4-bit file is ONNX Runtime's, with blocks of 32 and zero points."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from mstrain import Model

    logging.disable(logging.INFO)
    onnx.save(dense_model(2, 16), f"{folder}/tiny.onnx")
    onnx.save(dense_model(LAYERS, WIDTH), source := f"{folder}/float32.onnx")
    model = Model.load(source)
    for kind in ("float16", "int8"):
        model.export(f"{folder}/{kind}.onnx", quantize=kind)
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=False)
    quantizer.process()
    onnx.save(quantizer.model.model, f"{folder}/4-bit.onnx")


def train(path: str, rows: int, width: int, budget: str | None = None) -> dict:
    from mstrain import LoRA, Model

    x, y = np.random.default_rng(0).standard_normal((2, rows, width), np.float32)
    model = Model.load(path)
    model.compile("adam", "mse", lora=LoRA(rank=8), learning_rate=1e-5, memory_budget=budget)
    times = []
    for _ in range(STEPS * (1 if rows > 32 else 5)):
        start = time.perf_counter()
        model.train_step(x, y)
        times.append(time.perf_counter() - start)
    return {"peak": megabytes("VmHWM"), "held": megabytes("VmRSS"), "ms": 1e3 * statistics.median(times[1:])}


def main(row_counts: list[int], folder: str) -> None:
    apart(write_files, folder)
    print("| Rows | Weights | Budget | Peak MB added | MB held afterwards | ms a step |\n|---|---|---|---|---|---|")
    for rows in row_counts:
        tiny, results = apart(train, f"{folder}/tiny.onnx", rows, 16), {}
        for kind, budget in VARIANTS:
            found = apart(train, f"{folder}/{kind}.onnx", rows, WIDTH, budget)
            results[kind] = [found["peak"] - tiny["peak"], found["held"] - tiny["held"], found["ms"]]
            cells = (f"{own:.0f} ({own / full:.0%})" for own, full in zip(results[kind], results["float32"]))
            print(f"| {rows} | {kind} | {budget or ''} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__" and not serve_call(globals()):
    if not all(map(str.isdecimal, sys.argv[1:])):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(list(map(int, sys.argv[1:])) or [256, 32, 8, 1], scratch)
