"""Pitched images, and image files. The files need Pillow, which the extra ``image`` installs."""

from dnnbind.image._files import imread, imwrite
from dnnbind.image._mat import Mat

__all__ = ["Mat", "imread", "imwrite"]
