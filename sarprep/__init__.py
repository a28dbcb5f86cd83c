"""Turn a labelled SAR dataset into a Zarr cache of images, prior maps and filter features."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so that `--help` loads no numerical library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
