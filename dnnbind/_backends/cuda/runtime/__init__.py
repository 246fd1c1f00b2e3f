"""A GPU's streams, memory and captures."""
