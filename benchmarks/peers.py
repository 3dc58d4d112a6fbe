"""Inference engines, each ready to run one ONNX model at float32 on every core."""

import io
import os
import sys
import warnings

import numpy as np

from benchmarks.harness import Work
from benchmarks.limits import CORES

# Both engines carry telemetry. OpenVINO does without it if its module cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import onnx  # noqa: E402
import onnxruntime  # noqa: E402
import openvino  # noqa: E402
import torch  # noqa: E402

torch.set_num_threads(CORES)
torch.set_grad_enabled(False)


def versions() -> str:
    return (
        f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {openvino.__version__.split('-')[0]}, "
        f"PyTorch {torch.__version__}"
    )


def exported(module: torch.nn.Module, x: np.ndarray) -> onnx.ModelProto:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), (torch.from_numpy(x),), file, dynamo=False, opset_version=17
        )
    return onnx.load_from_string(file.getvalue())


def engines(
    model: onnx.ModelProto, x: np.ndarray, module: torch.nn.Module | None = None
) -> dict[str, Work]:
    """Planar in and planar out, with the model fixed at the size of `x`."""
    for axis, length in zip(model.graph.input[0].type.tensor_type.shape.dim, x.shape, strict=True):
        axis.dim_value = length
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    data, name = model.SerializeToString(), model.graph.input[0].name

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = CORES, 3
    # Otherwise its threads would go on spinning through the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(data, options)

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": CORES}
    request = core.compile_model(core.read_model(data), "CPU", settings).create_infer_request()

    works: dict[str, Work] = {
        "ONNX Runtime": lambda: session.run(None, {name: x})[0],
        "OpenVINO": lambda: request.infer([x], share_inputs=True, share_outputs=True)[0],
    }
    if module is not None:
        works["PyTorch"] = lambda: module(torch.from_numpy(x)).numpy()
    return works
