"""FITS."""

from haloband.workers.formats.fits.read import open_image
from haloband.workers.formats.fits.write import FitsTarget as make_target

__all__ = ["make_target", "open_image"]
