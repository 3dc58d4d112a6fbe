"""Whole commands from file to file: haloband beside its peers, and beside a plain copy.

python -m benchmarks.files [blosc] [zstd] [tiff] [huge] [--folder DIR]

Every command is its own process, from start to synced result. Each peer is a function here,
which imports only what it needs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDE, CHUNK, SIGMA, RADIUS = 16384, 512, 2, 8
HUGE = (122_880, 131_072)
"""30 GiB of uint16."""
THREADS = 2
BLOSC_BLOCK = 512 << 10
"""The one that haloband writes, which is faster for its peers too. The source has the default."""
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
"""A checkout then starts as fast as an installed package, whose bytecode is cached."""
ZARRS = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}


def scene(rows, columns):
    """Twelve-bit structure at several scales, with sensor noise."""
    import numpy as np

    y, x = np.arange(*rows, dtype="f4")[:, None], np.arange(*columns, dtype="f4")
    noise = np.random.default_rng([rows[0], columns[0]]).standard_normal((len(y), len(x)), "f4")
    waves = 900 * np.sin(y / 310) * np.cos(x / 470) + 500 * np.sin(y / 23) * np.sin(x / 31)
    return (2000 + waves + 12 * noise).astype("u2")


def codec_of(path):
    """Files are named `who.codec.format`."""
    return Path(path).suffixes[0][1:]


def new_zarr(path, block=BLOSC_BLOCK):
    import zarr

    blosc = zarr.codecs.BloscCodec(
        cname="zstd", clevel=1, shuffle="shuffle", typesize=2, blocksize=block
    )
    codec = blosc if codec_of(path) == "blosc" else zarr.codecs.ZstdCodec(level=1)
    return zarr.create_array(
        path, shape=(SIDE, SIDE), chunks=(CHUNK,) * 2, dtype="u2", compressors=codec
    )


def write_tiff(path, tiles, shape=(SIDE, SIDE), **more):
    import tifffile

    codec = {"compression": "zlib", "compressionargs": {"level": 1}, "predictor": True}
    tifffile.imwrite(path, tiles, shape=shape, dtype="u2", tile=(256, 256), **codec, **more)


def make_zarr(_, path):
    array = new_zarr(path, block=0)
    for y in range(0, SIDE, CHUNK):
        array[y : y + CHUNK] = scene((y, y + CHUNK), (0, SIDE))


def make_tiff(_, path):
    corners = range(0, SIDE, 256)
    write_tiff(path, (scene((y, y + 256), (x, x + 256)) for y in corners for x in corners))


def make_huge(_, path):
    """One tile repeated, so that making the file takes no longer than writing it."""
    import imagecodecs

    tile = imagecodecs.deflate_encode(imagecodecs.delta_encode(scene((0, 256), (0, 256))), level=1)
    write_tiff(path, (tile for _ in range(HUGE[0] * HUGE[1] // 256**2)), HUGE, bigtiff=True)


def check_huge(source, result):
    """The tiles of the far corner, whose place in the image is past 2³³ samples."""
    import numpy as np
    import rasterio
    from scipy import ndimage

    window = tuple((length - 512, length) for length in HUGE)
    with rasterio.open(source) as given, rasterio.open(result) as made:
        expected = ndimage.gaussian_filter(given.read(1, window=window).astype(float), SIGMA)
        assert np.abs(made.read(1, window=window) - expected)[RADIUS:, RADIUS:].max() < 0.51


def copy_zarr(source, target):
    import zarr

    zarr.config.set(ZARRS)
    given, made = zarr.open_array(source), new_zarr(target)
    for y in range(0, SIDE, 2 * CHUNK):
        made[y : y + 2 * CHUNK] = given[y : y + 2 * CHUNK]


def through_dask(source, target, blur, tuned=True):
    """Tuned, it has the zarrs codecs and blocks of 16 chunks."""
    import dask.array
    import zarr

    zarr.config.set(ZARRS if tuned else {})
    blocks = dask.array.from_zarr(source, chunks=(4 * CHUNK,) * 2 if tuned else None)
    blur(blocks).store(new_zarr(target), lock=False, num_workers=THREADS)


def dask_image(source, target):
    from dask_image.ndfilters import gaussian_filter

    through_dask(source, target, lambda blocks: gaussian_filter(blocks, SIGMA))


def dask_opencv(source, target, tuned=True):
    import cv2

    cv2.setNumThreads(1)

    def blur(block):
        return cv2.GaussianBlur(block, (2 * RADIUS + 1,) * 2, SIGMA, borderType=cv2.BORDER_REFLECT)

    through_dask(source, target, lambda b: b.map_overlap(blur, RADIUS, "none", dtype="u2"), tuned)


def untuned_opencv(source, target):
    dask_opencv(source, target, tuned=False)


def copy_tiff(source, target):
    import tifffile

    with tifffile.TiffFile(source) as file:
        segments = file.pages.first.segments(maxworkers=THREADS, buffersize=16 << 20)
        tiles = (pixels[0] for pixels, _, _ in segments)
        write_tiff(target, tiles, maxworkers=THREADS, buffersize=32 << 20)


def vips(source, target):
    import pyvips

    image = pyvips.Image.new_from_file(source, access="sequential")
    # The widest kernel that it allows: 15 taps, to haloband's 17.
    blurred = image.gaussblur(SIGMA, min_ampl=1e-3, precision="float").rint().cast("ushort")
    tiles = {"tile": True, "tile_width": 256, "tile_height": 256}
    # Its level 1 gives a file nearly twice the size.
    blurred.tiffsave(target, compression="deflate", level=2, predictor="horizontal", **tiles)


def agree(ours, theirs):
    """Inside the borders, which libvips extends in its own way. dask-image rounds down twice."""
    import numpy as np
    import tifffile
    import zarr

    read = tifffile.imread if ours.endswith(".tif") else zarr.open_array
    a, b = (read(path)[RADIUS:-RADIUS:97, RADIUS:-RADIUS].astype(int) for path in (ours, theirs))
    assert np.abs(a - b).max() <= 2, "the results differ"


def synced(path, *, below=True):
    for file in [path, *path.rglob("*")] if below else [path]:
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def call(function, source, target):
    return [sys.executable, "-m", "benchmarks.files", "--call", function.__name__, source, target]


def haloband(source, target):
    codec = f"{codec_of(target)}:1"
    options = ["--dtype", "same", "--compression", codec, "--workers", THREADS, "--json"]
    return [
        sys.executable,
        "-m",
        "haloband.cli",
        "run",
        source,
        target,
        "gaussian:sigma=2",
        *options,
    ]


def measure(command, **variables):
    """Seconds, and the most resident MiB."""
    start, environment = time.perf_counter(), ENVIRONMENT | variables
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        if process.returncode:
            raise SystemExit(log.read())
    return seconds, usage.ru_maxrss / 1024


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def megabytes(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


def race(folder, suffix, make, rivals, turns):
    source = folder / f"source{suffix}"
    if not source.exists():
        measure(call(make, "-", source))
    names = ["haloband", *(rival.__name__ for rival in rivals)]
    targets = {name: folder / f"{name}{suffix}" for name in names}
    commands = {"haloband": haloband(source, targets["haloband"])}
    commands |= {rival.__name__: call(rival, source, targets[rival.__name__]) for rival in rivals}
    runs = {name: [] for name in names}
    for _ in range(turns):
        for name, command in commands.items():
            remove(targets[name])
            os.sync()
            runs[name].append(measure(command))
    for name in names:
        if name != "haloband" and not name.startswith("copy"):
            measure(call(agree, targets["haloband"], targets[name]))
        seconds, memory = min(runs[name])
        ratio = seconds / min(runs["haloband"])[0]
        size = megabytes(targets[name])
        figures = f"{seconds:6.2f} s {ratio:5.2f}x {memory:5.0f} MiB {size:5.0f} MB"
        print(f"{suffix[1:]:12} {name:15} {figures}")
    for target in targets.values():
        remove(target)


def huge(folder):
    source, target = folder / "huge.deflate.tif", folder / "huge-result.deflate.tif"
    measure(call(make_huge, "-", source))
    command = haloband(source, target)
    planning = [*command[:3], "plan", source, *command[6:]]
    plan = json.loads(subprocess.check_output(list(map(str, planning))))
    seconds, memory = measure(command)
    measure(call(check_huge, source, target))
    predicted = plan["workers"] * plan["peak_memory"] / 2**20
    print(
        f"30 GiB: {seconds:.0f} s, {memory:.0f} MiB in all; {predicted:.0f} MiB planned above idle"
    )


ZARR_RIVALS = [copy_zarr, dask_image, dask_opencv, untuned_opencv]
CASES = {
    "blosc": lambda at, n: race(at, ".blosc.zarr", make_zarr, ZARR_RIVALS, n),
    "zstd": lambda at, n: race(at, ".zstd.zarr", make_zarr, ZARR_RIVALS, n),
    "tiff": lambda at, n: race(at, ".deflate.tif", make_tiff, [copy_tiff, vips], n),
    "huge": lambda at, _: huge(at),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; huge needs 30 GB of disk")
    parser.add_argument("--folder", type=Path, help="keeps the sources for another run")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--call", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        name, source, target = arguments.call
        globals()[name](source, target)
        synced(Path(target))
        return
    with tempfile.TemporaryDirectory() as temporary:
        for case in arguments.cases or ["blosc", "zstd", "tiff"]:
            CASES[case](arguments.folder or Path(temporary), arguments.turns)


if __name__ == "__main__":
    main()
