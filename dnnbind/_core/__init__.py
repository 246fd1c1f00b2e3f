"""Pure Python: what devices, dtypes, views, options and problems are. No device code."""
