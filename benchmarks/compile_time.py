"""Seconds to the first step from an empty compile cache: python -m benchmarks.compile_time [DECODER.onnx]

Without an argument, stacks of small residual layers. With one, LoRA on every projection of a language model whose
inputs are `input_ids` and `attention_mask`.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import mstrain

DEPTHS, WIDTH, LENGTHS = (50, 200, 800), 32, (64, 96, 128)


def residual_layers(depth: int) -> bytes:
    """An ONNX model of `depth` layers `x + relu(dense(x))`."""
    rng, nodes, tensors = np.random.default_rng(0), [], []
    for layer in range(depth):
        weight, bias = f"layer{layer}.weight", f"layer{layer}.bias"
        tensors.append(numpy_helper.from_array(rng.standard_normal((WIDTH, WIDTH), np.float32) / depth, weight))
        tensors.append(numpy_helper.from_array(np.zeros(WIDTH, np.float32), bias))
        nodes.append(helper.make_node("Gemm", [f"x{layer}", weight, bias], [f"dense{layer}"], transB=1))
        nodes.append(helper.make_node("Relu", [f"dense{layer}"], [f"relu{layer}"]))
        nodes.append(helper.make_node("Add", [f"x{layer}", f"relu{layer}"], [f"x{layer + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, ["batch", WIDTH]) for layer in (0, depth))
    graph = helper.make_graph(nodes, "residual", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def time_depth(depth: int) -> None:
    model, x = mstrain.Model.load(residual_layers(depth)), np.ones((8, WIDTH), np.float32)
    start = time.perf_counter()
    model.compile("adam", "mse")
    model.train_step(x, x)
    print(f"{depth} layers: {time.perf_counter() - start:.1f} s to compile and take a step", flush=True)


def time_decoder(path: str) -> None:
    start = time.perf_counter()
    model = mstrain.Model.load(path)
    model.compile("adamw", "cross_entropy", lora=mstrain.LoRA(rank=8, targets=["*_proj*"]))
    print(f"{time.perf_counter() - start:.1f} s to load, with {len(model.trainable_names) // 2} adapters")
    for length in LENGTHS:
        ids = np.random.default_rng(0).integers(1000, size=(1, length))
        start = time.perf_counter()
        model.train_step({"input_ids": ids, "attention_mask": np.ones_like(ids)}, ids)
        print(f"{length} tokens: {time.perf_counter() - start:.1f} s to compile and take a step", flush=True)


def in_new_process(function, argument) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MSTRAIN_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(function, argument).result()


if __name__ == "__main__":
    if sys.argv[1:]:
        in_new_process(time_decoder, sys.argv[1])
    else:
        for layers in DEPTHS:
            in_new_process(time_depth, layers)
