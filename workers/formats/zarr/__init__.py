"""Zarr, versions 2 and 3, and OME-Zarr."""

from haloband.workers.formats.zarr.read import open_image
from haloband.workers.formats.zarr.write import ZarrTarget as make_target

__all__ = ["make_target", "open_image"]
