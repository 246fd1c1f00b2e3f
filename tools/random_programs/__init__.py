"""Random programs on which `dnnbind.compile` must equal the eager function."""
