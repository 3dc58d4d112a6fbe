"""A Gaussian from file to file with other libraries: read whole, filter with OpenCV, write.

Each writes the codec that haloband does, at its own fastest setting that compresses as well.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
import pyvips
import rasterio
import rasterio.shutil
import tifffile
import zarr
from astropy.io import fits

from benchmarks.files import BLOSC_BLOCK, RADIUS, SIGMA, THREADS, ZARRS

warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
warnings.simplefilter("ignore", PendingDeprecationWarning)
pyvips.cache_set_max(0)
POOL = ThreadPoolExecutor(THREADS)


def blur(image, out=None):
    return cv2.GaussianBlur(image, (2 * RADIUS + 1,) * 2, SIGMA, out, borderType=cv2.BORDER_REFLECT)


def blur_planes(image):
    """Over the last two axes, or the first two of a colour image."""
    if image.ndim == 2 or image.shape[-1] <= 4:
        return blur(image)
    out = np.empty_like(image)
    halves = np.array_split(np.arange(len(image)), THREADS)
    list(POOL.map(lambda planes: [blur(image[n], out[n]) for n in planes], halves))
    return out


def blur_around_holes(image):
    holes = np.isnan(image)
    result = blur(np.where(holes, np.float32(0), image))
    np.divide(result, blur((~holes).astype(image.dtype)), out=result, where=~holes)
    result[holes] = np.nan
    return result


@dataclass(frozen=True)
class Library:
    read: Callable
    write: Callable

    def __call__(self, source, target, *, holes=False, **settings):
        work = blur_around_holes if holes else blur_planes
        self.write(target, work(self.read(source)), **settings)


def _tifffile_write(path, image, codec="deflate", pyramid=False, tile=(256, 256)):
    settings = {"maxworkers": THREADS, "tile": tile}
    if image.shape[-1] > 4:
        planes = "separate" if tile and image.ndim == 3 else None
        settings |= {"photometric": "minisblack", "planarconfig": planes}
    if codec != "none":
        level = None if codec == "lzw" else {"level": 1}
        settings |= {"compression": codec, "compressionargs": level, "predictor": True}
    with tifffile.TiffWriter(path) as file:
        file.write(image, **settings)
        while pyramid and max(image.shape[:2]) > 256:
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            file.write(image, subfiletype=1, **settings)


def _gdal_read(path):
    with rasterio.open(path, num_threads=THREADS) as file:
        return file.read(1) if file.count == 1 else file.read()


def _gdal_write(path, image, codec="deflate", cog=False):
    planes = image.reshape(-1, *image.shape[-2:])
    settings = dict(zip(("count", "height", "width"), planes.shape, strict=True))
    settings |= {"dtype": image.dtype, "compress": codec, "num_threads": THREADS}
    if cog:
        settings |= {"driver": "COG", "level": 1, "predictor": "yes", "blocksize": 256}
        settings |= {"overview_resampling": "average"}
    else:
        settings |= {"driver": "GTiff", "zlevel": 1, "zstd_level": 1, "tiled": True}
        settings |= {"predictor": 1 if codec == "none" else 2 + (image.dtype.kind == "f")}
        settings |= {"interleave": "band"}
    with rasterio.open(path, "w", **settings) as file:
        file.write(planes)


def _opencv_write(path, image):
    full_chroma = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    cv2.imwrite(path, image, full_chroma if path.endswith(".jpg") else [])


def _zarr_read(path):
    with zarr.config.set(ZARRS):
        found = zarr.open(path, mode="r")
        return (found["0"] if isinstance(found, zarr.Group) else found)[...]


def _zarr_write(path, image, codec="blosc", chunks=(512, 512), shards=None, pyramid=False):
    blosc = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": BLOSC_BLOCK}
    codecs = {"blosc": zarr.codecs.BloscCodec(**blosc), "zstd": zarr.codecs.ZstdCodec(level=1)}
    settings = {"chunks": chunks, "shards": shards, "compressors": codecs[codec]}
    with zarr.config.set(ZARRS):
        zarr.create_array(path, name="0" if pyramid else None, data=image, **settings)
        level = 0
        while pyramid and max(image.shape) > 256:
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            level += 1
            zarr.create_array(path, name=str(level), data=image, **settings)


def _fits_read(path):
    image = fits.getdata(path)
    return image.astype(image.dtype.newbyteorder("="), copy=False)


def _fits_write(path, image):
    (fits.CompImageHDU if path.endswith(".fz") else fits.PrimaryHDU)(image).writeto(path)


def vips(source, target, codec="deflate", pyramid=False):
    image = pyvips.Image.new_from_file(source, access="sequential")
    # The widest kernel that it allows: 15 taps, to haloband's 17.
    if image.format == "uchar":
        blurred = image.gaussblur(SIGMA, min_ampl=0.05)
    else:
        blurred = image.gaussblur(SIGMA, min_ampl=1e-3, precision="float")
        blurred = blurred if image.format == "float" else blurred.rint().cast(image.format)
    tiles = {"tile": True, "tile_width": 256, "tile_height": 256, "pyramid": pyramid}
    predictor = "float" if image.format == "float" else "horizontal"
    settings = {
        "tif": {"compression": codec, "level": 2, "predictor": predictor, **tiles},
        "png": {"compression": 2, "filter": "up"},
        "jpg": {"Q": 95, "subsample_mode": "off"},
    }
    blurred.write_to_file(target, **settings[target.rpartition(".")[2]])


NUMPY = Library(lambda path: np.load(path, mmap_mode="r"), np.save)
TIFFFILE = Library(lambda path: tifffile.imread(path, maxworkers=THREADS), _tifffile_write)
GDAL = Library(_gdal_read, _gdal_write)
OPENCV = Library(lambda path: cv2.imread(path, cv2.IMREAD_UNCHANGED), _opencv_write)
ZARR = Library(_zarr_read, _zarr_write)
ASTROPY = Library(_fits_read, _fits_write)
