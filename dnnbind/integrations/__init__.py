"""dnnbind inside a framework. Each module is imported by name, and needs its framework."""
