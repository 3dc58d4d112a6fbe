"""Upscales a photograph through the service, whose token is in HALOBAND_TOKEN."""

import argparse
from pathlib import Path

import numpy as np
import onnx
from picture import picture
from PIL import Image
from showing import middle, save_pair

import haloband as hb

CUBIC = """
<ir_version: 9, opset_import: ["": 18]>
cubic (float[1, 3, h, w] small) => (float[1, 3, H, W] large) <float[4] scales = {1, 1, 4, 4}> {
    large = Resize <mode = "cubic"> (small, "", scales)
}
"""


def upscale(server: str, source: Path, target: Path, model: Path) -> hb.Report:
    """The model takes and gives RGB from 0 to 1."""
    steps = ["scale:factor=1/255", {"op": "onnx", "model": model}, "scale:factor=255"]
    with hb.Client(server) as client:
        return client.run(source, target, steps, dtype="uint8", overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--source", type=Path, help="8-bit RGB; without it, coast.png is invented")
    parser.add_argument("--model", type=Path, help="an ONNX model; without it, cubic.onnx is made")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--picture", type=Path, help="where to draw the middle, before and after")
    given = parser.parse_args()
    source, model = given.source, given.model
    if not source:
        Image.fromarray(picture(300, 450)).save(source := given.target.with_name("coast.png"))
    if not model:
        onnx.save(onnx.parser.parse_model(CUBIC), model := given.target.with_name("cubic.onnx"))
    report = upscale(given.server, source, given.target, model)
    print(f"{given.target}: {report.shape} {report.dtype} in {report.seconds:.2f} s")
    if given.picture:
        factor = round(report.shape[0] / hb.plan(source, []).to_dict()["shape"][0])
        before = np.kron(middle(source, factor), np.ones((factor, factor, 1)))
        after = middle(given.target)
        save_pair(given.picture, before[: len(after)], after[: len(before)])


if __name__ == "__main__":
    main()
