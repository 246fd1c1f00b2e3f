"""The operations of `dnnbind.ndimage`."""
