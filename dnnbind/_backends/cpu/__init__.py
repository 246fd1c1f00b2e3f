"""The NumPy back end, one family of operations a file."""
