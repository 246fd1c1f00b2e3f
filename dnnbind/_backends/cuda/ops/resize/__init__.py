"""Resizing, and its gradient."""
