"""Choosing among an operation's candidates, and the launch lists that they build."""
