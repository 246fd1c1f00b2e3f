"""Devices, streams and the moving of data, in terms of views."""
