"""Filters, pitched images and image files. The files need the extra ``image``, which is Pillow."""

from dnnbind._ops.filter import filter2d
from dnnbind.image._files import imread, imwrite
from dnnbind.image._mat import Mat

__all__ = ["Mat", "filter2d", "imread", "imwrite"]
