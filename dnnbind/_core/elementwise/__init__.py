"""The table of elementwise operations, and expression trees over it."""
