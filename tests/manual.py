"""Running the manual's examples as they are written, on small inputs with the names they use."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import tifffile
from PIL import Image

from haloband.cli import app
from tests.models import Net

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
SERVICE = "http://127.0.0.1:8000"
NOT_RUN = re.compile(r"^(make|pip|ray|export|haloband serve) ?|s3://|--device cuda|benchmarks\.")
"""These install, start a server, time, or need a bucket or a GPU. Other tests cover them."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def upscaler():
    net = Net(1, 3, "h", "w")
    return net.model(net.DepthToSpace(net.conv("x", 3, 12), blocksize=2))


def segmenter():
    net = Net(1, 1, "h", "w")
    return net.model(net.conv(net.Relu(net.conv("x", 1, 4)), 4, 1))


def make_inputs():
    """In the working folder."""
    import zarr
    from astropy.io import fits

    from tests.workers.formats.helpers import noise

    image = noise((300, 280), "uint16")
    for folder in ("scans/day", "out"):
        Path(folder).mkdir(parents=True)
    for name in ("dem", "scene", "slide", "in", "a", "scans/a", "scans/day/b"):
        tifffile.imwrite(f"{name}.tif", image)
    zarr.create_array("b.zarr", data=image)
    channels = {"axes": "CYX", "Channel": {"Name": ["DAPI"]}}
    tifffile.imwrite("slide.ome.tif", image[None], metadata=channels)
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(image, name="SCI")]).writeto("m13.fits")
    fits.writeto("psf.fits", np.ones((3, 3), "float32"))
    for name in ("photo.png", "photo.jpg"):
        Image.fromarray(noise((40, 60, 3))).save(name)
    for name, model in {"unet": segmenter(), "model": segmenter(), "upscale": upscaler()}.items():
        onnx.save(model, f"{name}.onnx")


def run_python(example):
    exec(example, {})
    return 1


def run_script(script, *arguments):
    """One of `examples/`, as `python` would run it."""
    path = ROOT / script
    with (
        mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
    ):
        runpy.run_path(str(path), run_name="__main__")


def run_shell(example):
    """Gives how many commands ran. Those in Python run in this process, which is much quicker."""
    lines = example.replace("\\\n", "").splitlines()
    lines = [line for line in lines if line and not NOT_RUN.search(line)]
    if not all(line.startswith(("haloband ", "python examples/")) for line in lines):
        subprocess.run(["bash", "-eo", "pipefail", "-c", "\n".join(lines)], check=True)
        return len(lines)
    for program, *arguments in (shlex.split(line, comments=True) for line in lines):
        if program == "python":
            run_script(*arguments)
        else:
            assert not app(arguments, standalone_mode=False), arguments
    return len(lines)


def run_page(page, folder, monkeypatch, service=SERVICE):
    """Each example starts from the same inputs. Gives how many examples and commands ran."""
    examples = [(run_python, text) for text in blocks(page, "python")]
    examples += [(run_shell, text) for text in blocks(page, "sh")]
    count = 0
    for number, (run, text) in enumerate(examples):
        (own := folder / str(number)).mkdir()
        monkeypatch.chdir(own)
        make_inputs()
        for manifest in blocks(page, "json"):
            Path("jobs.json").write_text(manifest.replace("s3://maps/", ""))
        count += run(text.replace(SERVICE, service))
    return count
