"""The norms and their gradients."""
