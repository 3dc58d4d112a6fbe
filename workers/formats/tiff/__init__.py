"""TIFF and BigTIFF, with GeoTIFF, COG, OME-TIFF and ImageJ."""

from haloband.workers.formats.tiff.read import open_image
from haloband.workers.formats.tiff.write import TiffTarget as make_target

__all__ = ["make_target", "open_image"]
