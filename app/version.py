"""The version of the installed package."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("gemma-server")
    except metadata.PackageNotFoundError:  # Run from a checkout that was never installed.
        return "0+unknown"
