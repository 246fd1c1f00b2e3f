"""The work that back ends are given, one family of operations a file."""
