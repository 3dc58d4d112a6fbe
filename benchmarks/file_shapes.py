"""File jobs of many shapes and formats, through `hb.run` in a warm process, beside their peers.

python -m benchmarks.file_shapes [WORD...] [--folder DIR] [--cluster local]

A word picks the cases whose names hold it. Every time runs up to a synced result.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

import haloband as hb
from benchmarks.file_peers import ASTROPY, GDAL, NUMPY, OPENCV, TIFFFILE, ZARR, vips
from benchmarks.files import RADIUS, SIGMA, megabytes, remove, scene, synced

BLUR = hb.Pipeline([f"gaussian:sigma={SIGMA}"])
TINY, USUAL, LARGE = (251, 257), (3001, 4003), (10007, 12007)
SECONDS = 0.3
"""Spent on each rival in a case, unless two runs take longer."""


@dataclass(frozen=True)
class Case:
    suffix: str
    shape: tuple[int, ...]
    dtype: str
    peers: Mapping[str, Callable]
    """The first also reads every result back, and makes the source unless `make` does."""
    settings: Mapping = field(default_factory=dict)
    """For the peers."""
    options: Mapping = field(default_factory=dict)
    make: Callable | None = None
    holes: bool = False


def pixels(case):
    colours = case.shape[-1] if len(case.shape) == 3 and case.shape[-1] <= 4 else 0
    rows = math.prod(case.shape) // case.shape[-1 - bool(colours)]
    image = scene((0, rows), (0, case.shape[-1 - bool(colours)]))
    if colours:
        image = np.stack(np.split(image, colours), axis=-1)
    image = (image >> 4 if case.dtype == "u1" else image).astype(case.dtype).reshape(case.shape)
    if case.holes:
        image[scene((0, case.shape[0]), (0, case.shape[1])) > 3100] = np.nan
    return image


def tiff(shape, dtype="u2", codec="deflate", others=("gdal", "libvips"), **more):
    peers = {"tifffile": TIFFFILE, "gdal": GDAL, "libvips": vips}
    peers = {name: peers[name] for name in ("tifffile", *others)}
    more["options"] = {"compression": codec, **more.get("options", {})}
    return Case(".tif", shape, dtype, peers, {"codec": codec, **more.pop("settings", {})}, **more)


def photo(suffix, shape, dtype="u1"):
    return Case(suffix, shape, dtype, {"opencv": OPENCV, "libvips": vips})


def store(shape, options=(), **settings):
    return Case(".zarr", shape, "u2", {"zarrs": ZARR}, settings, dict(options))


def npy(shape, dtype="f4", **options):
    return Case(".npy", shape, dtype, {"numpy": NUMPY}, options=options)


def fits(shape, dtype="f4", suffix=".fits"):
    return Case(suffix, shape, dtype, {"astropy": ASTROPY})


def striped(**layout):
    return partial(tifffile.imwrite, compression="deflate", predictor=True, **layout)


ALONE = {"others": ()}
FRAMES = {"axes": "TYX"}
CASES = {
    "npy, tiny": npy(TINY),
    "npy, usual": npy(USUAL),
    "npy, large": npy(LARGE),
    "npy, wide": npy((13, 1_000_003)),
    "npy, tall": npy((1_000_003, 13)),
    "npy, one row": npy((1, 4_000_037)),
    "npy, 5,000 frames": npy((5000, 61, 67), **FRAMES),
    "TIFF, tiny": tiff(TINY),
    "TIFF, usual": tiff(USUAL),
    "TIFF, large": tiff(LARGE, others=["gdal"]),
    "TIFF, RGB": tiff((*USUAL, 3), "u1", others=["libvips"]),
    "TIFF, float": tiff(USUAL, "f4", others=["gdal"]),
    "TIFF, holes": tiff(USUAL, "f4", others=["gdal"], holes=True, options={"nodata": math.nan}),
    "TIFF, uncompressed": tiff(USUAL, codec="none"),
    "TIFF, zstd": tiff(USUAL, codec="zstd", others=["gdal"]),
    "TIFF, LZW": tiff(USUAL, codec="lzw"),
    "TIFF, strips of a row": tiff(USUAL, make=striped(rowsperstrip=1)),
    "TIFF, one strip": tiff(USUAL, others=["gdal"], make=striped(rowsperstrip=USUAL[0])),
    "TIFF, wide": tiff((61, 200_003), **ALONE, settings={"tile": (64, 256)}),
    "TIFF, tall": tiff((200_003, 61), **ALONE, settings={"tile": (256, 64)}),
    "TIFF, 200 channels": tiff((200, 251, 257), others=["gdal"], options={"axes": "CYX"}),
    "TIFF, 5,000 pages": tiff((5000, 61, 67), **ALONE, settings={"tile": None}, options=FRAMES),
    "TIFF, pyramid": tiff(
        USUAL, others=["libvips"], settings={"pyramid": True}, options={"pyramid": True}
    ),
    "COG": Case(".tif", USUAL, "u2", {"gdal": GDAL}, {"cog": True}, {"format": "cog"}),
    "Zarr, tiny": store(TINY, chunks=TINY),
    "Zarr, usual": store(USUAL),
    "Zarr, large": store(LARGE),
    "Zarr, zstd": store(USUAL, {"compression": "zstd"}, codec="zstd"),
    "Zarr, chunks of 64": store(USUAL, {"chunks": 64}, chunks=(64, 64)),
    "Zarr, shards": store(
        USUAL, {"chunks": 128, "shards": 1024}, chunks=(128, 128), shards=(1024, 1024)
    ),
    "Zarr, 2,000 frames": store((2000, 61, 67), FRAMES, chunks=(1, 61, 67)),
    "Zarr, pyramid": store(USUAL, {"pyramid": True}, pyramid=True),
    "FITS, tiny": fits(TINY),
    "FITS, usual": fits(USUAL),
    "FITS, uint16": fits(USUAL, "u2"),
    "FITS, Rice": fits(USUAL, "i2", ".fits.fz"),
    "PNG, tiny": photo(".png", (*TINY, 3)),
    "PNG, usual": photo(".png", (*USUAL, 3)),
    "PNG, 16 bits": photo(".png", USUAL, "u2"),
    "JPEG, tiny": photo(".jpg", (*TINY, 3)),
    "JPEG, usual": photo(".jpg", (*USUAL, 3)),
    "JPEG, grey": photo(".jpg", USUAL),
}


def best_times(works, targets):
    """In turns. The last result is removed, and the disk settled, before the clock starts."""
    best, spent = dict.fromkeys(works, math.inf), dict.fromkeys(works, 0.0)
    for turn in range(50):
        for name, work in works.items():
            hopeless = turn and name != "haloband" and best[name] > 3 * min(best.values()) > 0.3
            if (turn > 1 and spent[name] > SECONDS) or hopeless:
                continue
            remove(targets[name])
            synced(targets[name].parent, below=False)
            start = time.perf_counter()
            work()
            seconds = time.perf_counter() - start
            best[name], spent[name] = min(best[name], seconds), spent[name] + seconds
    return best


def check_agree(case, ours, theirs):
    """Inside the borders, which libvips extends in its own way. It also rounds its weights."""
    read = next(iter(case.peers.values())).read
    a, b = (np.squeeze(read(str(path))) for path in (ours, theirs))
    inside = tuple(slice(RADIUS, -RADIUS, 7) if n > 4 * RADIUS else slice(None) for n in a.shape)
    a, b = a[inside].astype(float), b[inside].astype(float)
    assert np.array_equal(np.isnan(a), np.isnan(b)), "the holes differ"
    assert np.nanmean(np.abs(a - b)) < 1, "the results differ"


def run_peer(peer, case, source, target):
    peer(str(source), str(target), **case.settings, **({"holes": True} if case.holes else {}))
    synced(target)
    synced(target.parent, below=False)


def race(name, case, folder, cluster):
    """Returns the best peer's time over haloband's."""
    source = folder / f"{name}{case.suffix}"
    if not source.exists():
        make = case.make or partial(next(iter(case.peers.values())).write, **case.settings)
        make(str(source), pixels(case))
        os.sync()
    targets = {who: folder / f"{who}{case.suffix}" for who in ("haloband", *case.peers)}
    options = {"dtype": "same", "cluster": cluster, **case.options}
    works = {"haloband": partial(hb.run, source, targets["haloband"], BLUR, **options)}
    works |= {
        who: partial(run_peer, p, case, source, targets[who]) for who, p in case.peers.items()
    }
    times = best_times(works, targets)
    ours, best = times.pop("haloband"), min(times, key=times.get)
    check_agree(case, targets["haloband"], targets[best])
    size = megabytes(targets["haloband"]) / megabytes(targets[best])
    print(
        f"{name:22} {ours * 1e3:8.1f} ms  {best:9} {times[best] * 1e3:8.1f} ms "
        f"{times[best] / ours:5.2f}x  {size:4.0%} of its size",
        flush=True,
    )
    for target in targets.values():
        remove(target)
    return times[best] / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--folder", type=Path, help="keeps the sources for another run")
    parser.add_argument("--cluster")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        ratios = [
            race(name, case, arguments.folder or Path(temporary), arguments.cluster)
            for name, case in CASES.items()
            if any(word in name for word in arguments.words)
        ]
    mean = math.exp(np.mean(np.log(ratios)))
    print(f"{len(ratios)} cases: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
