"""Whole networks on images that are on the card, beside PyTorch with cuDNN.

python -m benchmarks.gpu.networks MODELS_FOLDER [--sides 512 1024 2048] [--compiled 1024]

haloband takes and gives planar float32 at either precision. PyTorch gets its input in the type
and layout that it runs in. Errors are L2, against PyTorch in float64 at 512².
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import haloband as hb
from benchmarks.gpu import timing
from benchmarks.gpu.eager import eager
from benchmarks.harness import Work

PLANAR, LAST = torch.contiguous_format, torch.channels_last
PEERS = {
    "float32": (torch.float32, PLANAR),
    "float32 last": (torch.float32, LAST),
    "TF32": (torch.float32, LAST),
    "float16": (torch.float16, LAST),
}


def peer(path: Path, name: str, x: torch.Tensor, *, compiled: bool = False) -> Work:
    dtype, layout = PEERS[name]
    model, given = eager(path, dtype, layout), x.to(dtype, memory_format=layout)
    model = torch.compile(model, dynamic=False) if compiled else model

    def work() -> torch.Tensor:
        torch.backends.cudnn.allow_tf32 = name == "TF32"
        return model(given)

    return work


def contestants(path: Path, pipeline: hb.Pipeline, x: torch.Tensor) -> dict[str, Work]:
    ours = {
        f"haloband {p}": partial(pipeline, x, device="cuda", precision=p)
        for p in ("float32", "float16")
    }
    return ours | {name: peer(path, name, x) for name in PEERS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sides", type=int, nargs="+", default=[512, 1024, 2048])
    parser.add_argument(
        "--compiled", type=int, nargs="*", default=[1024], help="sides for torch.compile"
    )
    arguments = parser.parse_args()
    timing.describe()
    torch.set_grad_enabled(False)
    for path in sorted(arguments.folder.glob("*.onnx")):
        pipeline = hb.Pipeline.load(path)
        shape = (1, pipeline.steps[0].channels())
        torch.backends.cudnn.benchmark = False
        x = torch.rand(*shape, 512, 512, device="cuda")
        exact = eager(path, torch.float64, PLANAR)(x.double())
        errors = {
            n: timing.error(work(), exact) for n, work in contestants(path, pipeline, x).items()
        }
        print(f"{path.stem}: errors", ", ".join(f"{n} {e:.1e}" for n, e in errors.items()))
        torch.backends.cudnn.benchmark = True
        for side in arguments.sides:
            x = torch.rand(*shape, side, side, device="cuda")
            works = contestants(path, pipeline, x)
            if side in arguments.compiled:
                torch.compiler.reset()
                works |= {
                    f"compiled {n}": peer(path, n, x, compiled=True) for n in ("float32", "float16")
                }
            times = timing.best_times(works)
            single = min(times["float32"], times["float32 last"]) / times["haloband float32"]
            half = times["float16"] / times["haloband float16"]
            each = ", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in times.items())
            print(
                f"  {side}²: {single:.2f}x at float32, {half:.2f}x at float16; ms: {each}",
                flush=True,
            )


if __name__ == "__main__":
    main()
