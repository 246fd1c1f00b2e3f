"""dnnbind beside its peers, on checked results. Run ``python -m benchmarks``."""
