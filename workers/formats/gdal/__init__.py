"""What GDAL says of a TIFF, PNG or JPEG image, in a tag or in files beside it."""
