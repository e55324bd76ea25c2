"""Ops of the domain "ai.onnx.ml", in the arrangements that skl2onnx writes."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from mstrain import Model, ModelError
from tests.formats.onnx.files import assert_near, load, model_of, normal, run_file, run_onnxruntime

SIX = "coefficients = [0.5, -1.0, 2.0, 0.25, 1.5, -0.75], intercepts = [0.1, -0.2]"
CLASSIFIER = f"label, scores = ai.onnx.ml.LinearClassifier<{SIX}, classlabels_ints = [7, 4], post_transform = "


def pipeline(nodes, outputs="float[N, M] y", **tensors):
    model = model_of(f"(float[N, 3] x) => ({outputs}) {{ {nodes} }}", **tensors)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.mark.parametrize(
    "model",
    [
        pipeline("y = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, -1.0]>(x)"),
        *(pipeline(f'y = ai.onnx.ml.Normalizer<norm = "{norm}">(x)') for norm in ("MAX", "L1", "L2")),
        pipeline("y = ai.onnx.ml.Binarizer<threshold = 0.25>(x)"),
        pipeline("y = ai.onnx.ml.Imputer<imputed_value_floats = [1.0, 2.0, 3.0]>(x)"),
        pipeline("r = Sqrt(x) y = ai.onnx.ml.Imputer<imputed_value_floats = [9.0], replaced_value_float = nan>(r)"),
        pipeline("y = ai.onnx.ml.ArrayFeatureExtractor(x, at)", at=[[2], [0]]),
        pipeline("at = ArgMax<axis = 1>(x) y = ai.onnx.ml.ArrayFeatureExtractor(v, at)", "float[1, N] y", v=normal(3)),
        pipeline(f"y = ai.onnx.ml.LinearRegressor<{SIX}, targets = 2>(x)"),
        *(
            pipeline(f'{CLASSIFIER}"{transform}">(x)', "int64[N] label, float[N, 2] scores")
            for transform in ("NONE", "SOFTMAX", "LOGISTIC")
        ),
    ],
)
def test_results_are_onnx_runtimes(model):
    x = np.vstack([normal(5, 3), np.zeros((1, 3), np.float32)])
    for found, expected in zip(run_file(load(model), x), run_onnxruntime(model, x), strict=True):
        assert_near(found, expected)


def test_a_pipeline_gives_a_matrix_and_trains_its_classifier_from_the_logits():
    source = pipeline(
        "z = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, -1.0]>(x)"
        f'{CLASSIFIER}"SOFTMAX">(z) p = ai.onnx.ml.Normalizer<norm = "L1">(scores)'
        "y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 4]>(p)"
    )
    source.graph.node[1].name = "head"
    row = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    source.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(row))
    model, x, y = Model.load(source.SerializeToString()), normal(4, 3), np.array([0, 1, 1, 0])
    expected = np.array([[row[7], row[4]] for row in run_onnxruntime(source, x)[0]], np.float32)
    assert_near(model.predict(x), expected)
    model.compile("sgd", "cross_entropy")
    assert model.get_weights().keys() == {"head.coefficients", "head.intercepts"}
    assert model.train_step(x, y) == pytest.approx(-np.log(expected[range(4), y]).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (f"{SIX}, classlabels_ints = [0, 1, 2]", "do not make 3 outputs"),
        (f'{SIX}, classlabels_ints = [0, 1], post_transform = "PROBIT"', "post_transform"),
    ],
)
def test_classifiers_that_are_refused(attributes, message):
    with pytest.raises(ModelError, match=message):
        load(pipeline(f"label, y = ai.onnx.ml.LinearClassifier<{attributes}>(x)"))
