"""SciPy's linear filters."""
