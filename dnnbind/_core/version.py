"""The release, which the disk cache needs below the package's top."""

VERSION = "0.2.0"
