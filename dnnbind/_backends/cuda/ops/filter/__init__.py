"""Linear filters of any rank. `filter2d` is a convolution, unless its kernel is separable."""
