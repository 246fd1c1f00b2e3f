"""Reading and writing images. Needs Pillow, which the extra ``image`` installs."""

from dnnbind.image._files import imread, imwrite

__all__ = ["imread", "imwrite"]
