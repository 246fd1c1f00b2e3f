"""Convolutions on cuDNN's graph API."""
