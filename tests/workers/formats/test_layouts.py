"""Every way of storing pixels gives the bits of the same array in memory."""

import gzip
import io
import itertools
import pickle
import shutil
import zlib

import imagecodecs
import numcodecs
import numpy as np
import pytest
import tifffile
import zarr
from astropy.io import fits
from PIL import Image

import haloband as hb
from haloband.planner.image import Box
from haloband.planner.options import parse_options
from haloband.planner.ranges import Span
from haloband.workers import runner
from haloband.workers.formats import jpeg, png
from haloband.workers.formats.places import locate
from haloband.workers.formats.source import open_source
from haloband.workers.formats.tiff import plain, tables, write
from tests.workers.formats.helpers import BLUR, COPY, as_read, gdal, noise, write_geotiff

TYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
TYPES += ["float16", "float32", "float64", "complex64"]


def assert_reads_as(path, array, axes, **options):
    """Whole, through bands, and in boxes that fall across chunks in any order."""
    hb.run(path, path.with_name("out.npy"), BLUR, axes=axes, bands=5, overwrite=True, **options)
    np.testing.assert_array_equal(np.load(path.with_name("out.npy")), BLUR(array, axes=axes))
    source = open_source(locate(path), parse_options({"axes": axes, **options}), None)
    image, reader = source.image, pickle.loads(pickle.dumps(source)).reader()
    rng = np.random.default_rng(0)
    for _ in range(20):
        first = int(rng.integers(image.frames))
        ends = (
            sorted(rng.choice(n + 1, 2, replace=False).tolist())
            for n in (image.height, image.width)
        )
        box = Box(Span(first, first + 1), *(Span(*pair) for pair in ends))
        np.testing.assert_array_equal(reader.read(box), image.arrange(array)[image.select(box)])
    reader.close()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<u2", ">f4"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((70, 900), "YX"), ((40, 50, 3), "YXC"), ((2, 3, 2, 30, 41), "TCZYX"), ((30, 20, 400), "XYN")],
)
def test_npy(shape, axes, dtype, order, tmp_path):
    array = noise(shape, dtype)
    np.save(tmp_path / "in.npy", np.asarray(array, order=order))
    assert_reads_as(tmp_path / "in.npy", array, axes)


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7}, {"rowsperstrip": 99}])
@pytest.mark.parametrize(
    "codec",
    [
        {},
        {"byteorder": ">", "bigtiff": True},
        {"compression": "zlib", "predictor": True, "byteorder": ">"},
        {"compression": "lzw"},
        {"compression": "packbits"},
        {"compression": "zstd"},
        {"compression": "lerc"},
    ],
)
def test_tiff(codec, layout, planar, tmp_path):
    shape, axes = ((2, 50, 70, 3), "TYXC") if planar == "contig" else ((2, 3, 50, 70), "TCYX")
    array, path = noise(shape, "uint16"), tmp_path / "in.tif"
    tifffile.imwrite(path, array, photometric="rgb", planarconfig=planar, **layout, **codec)
    assert_reads_as(path, array, axes)


@pytest.mark.parametrize(
    "settings",
    [
        {"imagej": True, "truncate": True},
        {"ome": True, "compression": "zlib"},
        {"metadata": None},
        {"volumetric": True, "tile": (2, 16, 16)},
        {"bitspersample": 12},
        {"compression": "jpeg2000", "tile": (32, 32)},
    ],
)
def test_tiff_stacks(settings, tmp_path):
    array = noise((5, 40, 50), "uint16")
    tifffile.imwrite(tmp_path / "in.tif", array, **settings)
    assert_reads_as(tmp_path / "in.tif", array, "ZYX")


@pytest.mark.parametrize("layout", [{"blockysize": 3}, {"tiled": True, "blockxsize": 48}])
@pytest.mark.parametrize(
    ("dtype", "predictor"), [("float32", 3), ("float64", 3), ("int16", 2), ("uint8", 2)]
)
@pytest.mark.parametrize(("interleave", "order"), [("pixel", "little"), ("band", "big")])
def test_predictors_as_gdal_writes_and_reads_them(
    interleave, order, dtype, predictor, layout, tmp_path, monkeypatch
):
    """Thin strips are decoded a few at a time, and the last few are fewer."""
    monkeypatch.setattr(plain, "THIN_STRIPS", 4000)
    planes, path = noise((3, 50, 70), dtype), tmp_path / "in.tif"
    settings = {"predictor": predictor, "interleave": interleave, "endianness": order, **layout}
    write_geotiff(path, planes, compress="deflate", **settings)
    hb.run(path, tmp_path / "out.tif", COPY, dtype="same", chunks=(16, 32), bands=3)
    with gdal(path) as given, gdal(tmp_path / "out.tif") as made:
        np.testing.assert_array_equal(made.read(), given.read())


def test_tiles_cut_short_at_the_edges_are_read_and_short_strips_are_not(tmp_path):
    array = noise((40, 50))
    corners = itertools.product((0, 32), (0, 32))
    tiles = (zlib.compress(array[y : y + 32, x : x + 32].tobytes()) for y, x in corners)
    settings = {"shape": array.shape, "dtype": "u1", "compression": "zlib"}
    tifffile.imwrite(tmp_path / "tiles.tif", tiles, tile=(32, 32), **settings)
    np.testing.assert_array_equal(as_read(tmp_path / "tiles.tif"), array)
    strips = (zlib.compress(row[: 49 if y == 7 else 50]) for y, row in enumerate(array))
    tifffile.imwrite(tmp_path / "strips.tif", strips, rowsperstrip=1, **settings)
    with pytest.raises(hb.JobError, match="strip 7 is truncated"):
        as_read(tmp_path / "strips.tif")


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("holed", [0, 1, 2])
def test_lerc_keeps_nan(holed, interleave, tmp_path):
    planes = noise((2, 40, 50), "float32")
    planes[:holed, 4:9, 5:20] = np.nan
    path = write_geotiff(tmp_path / "in.tif", planes, compress="lerc_zstd", interleave=interleave)
    found = as_read(path)
    np.testing.assert_array_equal(
        found if interleave == "band" else found.transpose(2, 0, 1), planes
    )


def test_jpeg_planes(tmp_path):
    path = write_geotiff(
        tmp_path / "in.tif", noise((3, 40, 50)), compress="jpeg", interleave="band"
    )
    with gdal(path) as given:
        np.testing.assert_array_equal(as_read(path), given.read())


def test_an_array_that_tifffile_saved_as_rows_needs_axes(tmp_path):
    array = noise((40, 50, 6))
    tifffile.imwrite(tmp_path / "in.tif", array)
    with pytest.raises(hb.RefusedError, match="name them with axes"):
        hb.plan(tmp_path / "in.tif", BLUR)
    assert_reads_as(tmp_path / "in.tif", array, "YXC")


@pytest.mark.parametrize("options", [{}, {"bands": 3}, {"memory": "9MiB", "pyramid": True}])
def test_small_frames_share_a_chunk(options, tmp_path):
    array = noise((2, 333, 40, 30))
    np.save(tmp_path / "in.npy", array)
    hb.run(tmp_path / "in.npy", tmp_path / "out.zarr", BLUR, axes="TZYX", **options)
    made = zarr.open_array(tmp_path / "out.zarr" / ("0" if "pyramid" in options else ""))
    assert made.chunks == (1, 20, 40, 30)
    np.testing.assert_array_equal(made[...], BLUR(array, axes="TZYX"))


def test_sparse_tiles_hold_nodata(tmp_path):
    planes = np.full((1, 64, 64), -1, "int16")
    planes[:, :16, :16] = 7
    path = write_geotiff(
        tmp_path / "in.tif",
        planes,
        nodata=-1,
        tiled=True,
        blockxsize=16,
        blockysize=16,
        sparse_ok=True,
    )
    with tifffile.TiffFile(path) as file:
        assert 0 in file.pages.first.databytecounts
    np.testing.assert_array_equal(as_read(path), np.where(planes[0] < 0, np.nan, 7))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"compressors": None},
        {
            "compressors": zarr.codecs.GzipCodec(),
            "serializer": zarr.codecs.BytesCodec(endian="big"),
        },
        {"compressors": [zarr.codecs.BloscCodec(), zarr.codecs.Crc32cCodec()]},
        {"filters": [zarr.codecs.TransposeCodec(order=(2, 1, 0))]},
        {"shards": (4, 32, 48)},
        {"shards": {"shape": (2, 48, 48), "index_location": "start"}, "compressors": None},
        {
            "shards": (2, 16, 24),
            "compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()],
        },
        {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4"), "fill_value": None},
        {"zarr_format": 2, "compressors": numcodecs.Zlib(), "dtype": ">u2"},
        {"zarr_format": 2, "order": "F"},
        {"zarr_format": 2, "filters": [numcodecs.Delta("<u2")]},
    ],
)
def test_zarr(settings, tmp_path):
    array = noise((5, 50, 70), "uint16")
    array[:2, :16, :24] = 0
    settings = {"shape": array.shape, "dtype": "u2", "chunks": (2, 16, 24)} | settings
    zarr.create_array(tmp_path / "in.zarr", **settings)[...] = array
    assert_reads_as(tmp_path / "in.zarr", array, "TYX")


def test_zipped_zarr(tmp_path):
    array = noise((50, 70))
    zarr.create_array(tmp_path / "in.zarr", data=array, chunks=(16, 16))
    shutil.make_archive(tmp_path / "in.zarr", "zip", tmp_path / "in.zarr")
    assert_reads_as(tmp_path / "in.zarr.zip", array, "YX")


@pytest.mark.parametrize("kind", ["plain", "tiled", "gzipped"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "uint32", "float32"])
def test_fits(dtype, kind, tmp_path):
    array, path = noise((3, 40, 50), dtype), tmp_path / "in.fits"
    tiles = {"compression_type": "GZIP_2", "quantize_level": 0, "tile_shape": (1, 16, 20)}
    hdu = fits.CompImageHDU(array, **tiles) if kind == "tiled" else fits.ImageHDU(array)
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(path)
    if kind == "gzipped":
        path.write_bytes(gzip.compress(path.read_bytes()))
    assert_reads_as(path, array, "ZYX", nodata="none")


@pytest.mark.parametrize("tile", [None, (2, 16, 20)])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32"])
def test_rice(dtype, tile, tmp_path):
    array = noise((3, 40, 50), dtype)
    array[:, 0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    fits.CompImageHDU(array, tile_shape=tile).writeto(tmp_path / "in.fits")
    assert_reads_as(tmp_path / "in.fits", array, "ZYX")
    hb.run(tmp_path / "in.fits", tmp_path / "out.fits.fz", COPY, axes="ZYX", dtype="same")
    with fits.open(tmp_path / "out.fits.fz", disable_image_compression=True) as hdus:
        hdus.verify("exception")
    np.testing.assert_array_equal(fits.getdata(tmp_path / "out.fits.fz"), array)


@pytest.mark.parametrize(("mode", "bits"), [("1", 1), ("P", 2), ("L", 8), ("RGB", 8)])
def test_png(mode, bits, tmp_path):
    picture = Image.fromarray(noise((30, 45, 3)) * 2)
    picture = picture.quantize(4) if mode == "P" else picture.convert(mode)
    picture.save(tmp_path / "in.png", bits=bits)
    array = np.asarray(picture.convert("RGB" if mode in ("P", "RGB") else "L"))
    assert_reads_as(tmp_path / "in.png", array, "YXC"[: array.ndim])


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize(
    "settings", [{}, {"progressive": True}, {"subsampling": 0, "keep_rgb": True}]
)
def test_jpeg(settings, mode, tmp_path):
    Image.fromarray(noise((30, 45, 3)) * 2).convert(mode).save(tmp_path / "in.jpg", **settings)
    with Image.open(tmp_path / "in.jpg") as picture:
        array = np.asarray(picture)
    assert_reads_as(tmp_path / "in.jpg", array, "YXC"[: array.ndim])


def read_with_gdal(path):
    with gdal(path) as made:
        return made.read(1)


READERS = {
    "out.npy": np.load,
    "out.tif": tifffile.imread,
    "out.zarr": lambda path: zarr.open_array(path)[...],
    "out.fits": fits.getdata,
    "out.fits.fz": fits.getdata,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_is_written_exactly(dtype, name, tmp_path):
    array = noise((37, 45), dtype)
    np.save(tmp_path / "in.npy", array)
    if "fits" in name and dtype in ("float16", "complex64"):
        with pytest.raises(hb.RefusedError, match=f"no {dtype} samples; set dtype"):
            hb.run(tmp_path / "in.npy", tmp_path / name, COPY, dtype="same")
        return
    hb.run(tmp_path / "in.npy", tmp_path / name, COPY, dtype="same", bands=3)
    np.testing.assert_array_equal(READERS[name](tmp_path / name), array)
    np.testing.assert_array_equal(as_read(tmp_path / name, dtype=dtype, nodata="none"), array)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32"])
@pytest.mark.parametrize("codec", ["none", "deflate:9", "zstd", "lzw", "packbits", "lzma"])
def test_gdal_reads_every_tiff_codec(codec, dtype, tmp_path):
    array = noise((37, 45), dtype)
    np.save(tmp_path / "in.npy", array)
    hb.run(
        tmp_path / "in.npy", tmp_path / "out.tif", COPY, dtype="same", compression=codec, chunks=16
    )
    np.testing.assert_array_equal(read_with_gdal(tmp_path / "out.tif"), array)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(("dtype", "codec"), [("uint8", "none"), ("uint16", "deflate:9")])
def test_a_png_of_several_blocks(dtype, codec, channels, tmp_path, monkeypatch):
    monkeypatch.setattr(png, "BLOCK_BYTES", 1000)
    array = noise((37, 45, channels), dtype)
    np.save(tmp_path / "in.npy", array)
    hb.run(tmp_path / "in.npy", tmp_path / "out.png", COPY, axes="YXC", compression=codec)
    made = imagecodecs.png_decode((tmp_path / "out.png").read_bytes())
    np.testing.assert_array_equal(made, array.squeeze())


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_jpeg_of_many_blocks_has_the_pixels_of_one_encoded_whole(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(jpeg, "BLOCK_BYTES", 1000)
    picture = Image.fromarray(noise((203, 45, 3)) * 2).convert(mode)
    profile = bytes(range(256)) * 300
    picture.save(tmp_path / "in.tif", dpi=(72, 300), icc_profile=profile)
    picture.save(tmp_path / "whole.jpg", quality=80, subsampling=0)
    hb.run(tmp_path / "in.tif", tmp_path / "out.jpg", COPY, compression="jpeg:80")
    with Image.open(tmp_path / "out.jpg") as made, Image.open(tmp_path / "whole.jpg") as whole:
        np.testing.assert_array_equal(made, whole)
        assert (made.info["dpi"], made.info["icc_profile"]) == ((72, 300), profile)


def test_blosc_shuffles_whole_samples(tmp_path):
    np.save(tmp_path / "in.npy", np.arange(512 * 512, dtype="u4").reshape(512, 512))
    hb.run(tmp_path / "in.npy", tmp_path / "out.zarr", COPY, dtype="same")
    _, _, flags, item_size = (tmp_path / "out.zarr/c/0/0").read_bytes()[:4]
    assert (flags & 1, item_size) == (1, 4)


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
@pytest.mark.parametrize("codec", ["none", "blosc:5", "zstd", "gzip"])
def test_zarr_reads_every_codec(codec, format, tmp_path):
    array = noise((37, 45), "int16")
    np.save(tmp_path / "in.npy", array)
    options = {"compression": codec, "chunks": (10, 20), "format": format, "dtype": "same"}
    hb.run(tmp_path / "in.npy", tmp_path / "out", COPY, **options)
    made = zarr.open_array(tmp_path / "out")
    assert (made.chunks, made.metadata.zarr_format) == ((10, 20), int(format[-1]))
    np.testing.assert_array_equal(made[...], array)


@pytest.mark.parametrize(
    "format", ["npy", "tiff", "ome-tiff", "imagej", "zarr", "ome-zarr", "fits"]
)
@pytest.mark.parametrize("axes", ["YXC", "CYX", "XY", "NYXC", "CZTYX", "YCXT"])
def test_any_axis_order_reaches_any_target(axes, format, tmp_path):
    """Some formats have an order of their own. No two axes here are equally long."""
    sizes = {"Y": 37, "X": 45, "C": 3, "N": 2, "T": 4, "Z": 2}
    array = noise([sizes[name] for name in axes], "uint16")
    np.save(tmp_path / "in.npy", array)
    hb.run(tmp_path / "in.npy", tmp_path / "out", BLUR, axes=axes, format=format, bands=4)
    expected = BLUR(array, axes=axes)
    order = sorted(range(len(axes)), key=lambda axis: -expected.shape[axis])
    read = READERS.get(f"out.{format.removeprefix('ome-')}", tifffile.imread)
    made = read(tmp_path / ("out/0" if format == "ome-zarr" else "out"))
    if format in ("npy", "zarr") or (format == "tiff" and axes in ("YXC", "CYX", "NYXC")):
        assert made.shape == expected.shape
    by_length = made.transpose(sorted(range(made.ndim), key=lambda axis: -made.shape[axis]))
    np.testing.assert_array_equal(by_length, expected.transpose(order))


@pytest.mark.parametrize(
    "options", [{"chunks": 32}, {"chunks": 16, "shards": (64, 32)}, {"shards": 64}]
)
def test_bands_thinner_than_chunks_lose_no_rows(options, tmp_path):
    array = noise((100, 70))
    np.save(tmp_path / "in.npy", array)
    for bands in (7, 100):
        hb.run(tmp_path / "in.npy", tmp_path / f"{bands}.zarr", BLUR, bands=bands, **options)
        made = zarr.open_array(tmp_path / f"{bands}.zarr")
        assert (made.shards is None) == ("shards" not in options)
        np.testing.assert_array_equal(made[...], BLUR(array))


@pytest.mark.parametrize("name", ["out.tif", "out.cog.tif", "out.zarr", "out.npy", "out.fits"])
def test_column_blocks_and_wrapped_borders(name, tmp_path):
    array = noise((300, 9000), "float32")
    tifffile.imwrite(tmp_path / "in.tif", array, tile=(48, 48))
    chunks = {"chunks": 128} if name.endswith(("tif", "zarr")) else {}
    for steps, memory in (["gaussian:sigma=3"], "9MiB"), (["box:size=5,mode=wrap"], None):
        options = {"memory": memory, "overwrite": True, **chunks}
        plan = hb.plan(tmp_path / "in.tif", steps, target=name, **options)
        assert not memory or plan.phases[-1].strip[2] < 9000 or not chunks
        hb.run(tmp_path / "in.tif", tmp_path / name, steps, **options)
        made = READERS[name.replace(".cog", "")](tmp_path / name)
        np.testing.assert_array_equal(made, hb.Pipeline(steps)(array))


@pytest.mark.parametrize("format", ["tiff", "cog"])
def test_a_tiff_past_the_classic_limit_becomes_bigtiff(format, tmp_path, monkeypatch):
    array = noise((300, 300), "uint16")
    np.save(tmp_path / "in.npy", array)
    for limit in (1 << 32, 50_000):
        monkeypatch.setattr(write, "CLASSIC_LIMIT", limit)
        hb.run(tmp_path / "in.npy", tmp_path / f"{limit}.tif", BLUR, format=format)
        with tifffile.TiffFile(tmp_path / f"{limit}.tif") as file:
            assert file.is_bigtiff == (limit == 50_000)
        np.testing.assert_array_equal(read_with_gdal(tmp_path / f"{limit}.tif"), BLUR(array))


@pytest.mark.parametrize("chunks", [16, 64])
def test_a_bigtiff_header_holds_offsets_past_32_bits(chunks, tmp_path):
    np.save(tmp_path / "in.npy", noise((3, 40, 50)))
    options = parse_options({"axes": "TYX", "chunks": chunks})
    job = runner.prepare(tmp_path / "in.npy", tmp_path / "out.tif", (), options)
    layout = job.passes[0].target.layout
    extents = [np.full((*layout.grid(0), 2), (5 << 32, 99))]
    data = tables.filled(layout.header(big=True), layout, extents)
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        assert {at for page in file.pages for at in page.dataoffsets} == {5 << 32}
    with pytest.raises(ValueError, match="beyond what its header"):
        tables.filled(layout.header(big=False), layout, extents)


def test_parts_come_in_any_order_from_several_writers_and_twice(tmp_path):
    array = noise((64, 64))
    np.save(tmp_path / "in.npy", array)
    for name in ("out.tif", "out.zarr", "out.npy"):
        options = parse_options({"dtype": "same", "chunks": None if "npy" in name else 32})
        target = runner.prepare(tmp_path / "in.npy", tmp_path / name, (), options).passes[0].target
        target.prepare()
        writers = [pickle.loads(pickle.dumps(target)).writer() for _ in range(2)]
        for number, (y, x) in enumerate(itertools.product((32, 0), (32, 0))):
            box = Box(Span(0, 1), Span(y, y + 32), Span(x, x + 32))
            for writer in writers[number % 2 :]:
                pixels = writer.buffer(box)
                pixels[...] = array[y : y + 32, x : x + 32]
                receipt = writer.write(box, pixels)
            target.accept(box, pickle.loads(pickle.dumps(receipt)))
        for writer in writers:
            writer.close()
        assert not (tmp_path / name).exists()
        target.publish()
        np.testing.assert_array_equal(READERS[name](tmp_path / name), array)


@pytest.mark.parametrize(
    "layout", [{"tile": (64, 64)}, {"rowsperstrip": 1}, {"rowsperstrip": 2048}]
)
def test_each_chunk_is_decoded_once(layout, tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "in.tif", noise((2048, 1024)), compression="zstd", **layout)
    decoded, original = [], plain.PlainSegments._decoded

    def counted(self, page, places):
        decoded.extend(places)
        return original(self, page, places)

    monkeypatch.setattr(plain.PlainSegments, "_decoded", counted)
    whole = layout.get("rowsperstrip") == 2048
    hb.run(tmp_path / "in.tif", tmp_path / "out.tif", BLUR, bands=16, workers=1 + whole, chunks=64)
    assert len(decoded) == len(set(decoded)) > 0


def test_a_png_is_decoded_once_and_counted_in_the_plan(tmp_path, monkeypatch):
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(np.zeros((3000, 3000), "u2")))
    calls, decode = [], imagecodecs.png_decode
    monkeypatch.setattr(imagecodecs, "png_decode", lambda data: calls.append(1) or decode(data))
    assert hb.plan(tmp_path / "in.png", BLUR).peak_memory > 18e6
    with pytest.raises(hb.RefusedError, match=r"needs \d+.*MiB.*allows 10MiB"):
        hb.plan(tmp_path / "in.png", BLUR, memory="10MiB")
    assert not calls
    hb.run(tmp_path / "in.png", tmp_path / "out.npy", BLUR, dtype="uint8", bands=8, workers=2)
    assert len(calls) == 1


def test_a_source_is_known_by_its_content(tmp_path):
    data = io.BytesIO()
    Image.fromarray(noise((9, 9))).save(data, "png")
    (tmp_path / "misnamed.jpg").write_bytes(data.getvalue())
    np.testing.assert_array_equal(as_read(tmp_path / "misnamed.jpg"), noise((9, 9)))


def test_strips_take_whole_chunks_of_frames(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(64, 2048, 2048), chunks=(16, 64, 64), dtype="u1")
    assert hb.plan(tmp_path / "in.zarr", BLUR, axes="ZYX").phases[-1].strip[0] % 16 == 0


@pytest.mark.parametrize(
    ("dtype", "layout", "cause"),
    [
        ("uint32", {"nbits": 24, "endianness": "big"}, "little-endian"),
        ("float32", {"compress": "lerc", "endianness": "big"}, "little-endian"),
        ("complex64", {"compress": "deflate", "predictor": 2}, "predictor"),
    ],
)
def test_layouts_that_cannot_be_decoded_are_refused(dtype, layout, cause, tmp_path):
    with pytest.raises(hb.RefusedError, match=cause):
        hb.plan(write_geotiff(tmp_path / "in.tif", noise((1, 9, 9), dtype), **layout), COPY)


def test_a_jpeg_one_pixel_wide(tmp_path):
    np.save(tmp_path / "in.npy", np.full((50, 1), 7, np.uint8))
    hb.run(tmp_path / "in.npy", tmp_path / "out.jpg", ["box:size=1"])
    with Image.open(tmp_path / "out.jpg") as made:
        assert np.asarray(made).tolist() == [[7]] * 50
