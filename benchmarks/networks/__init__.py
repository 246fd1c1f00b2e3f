"""Six whole networks: `dnnbind.compile` beside `torch.compile`.

This file imports nothing, so that `fresh_process` starts without PyTorch.
"""
