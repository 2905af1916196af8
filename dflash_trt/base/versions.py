"""What is installed."""

from importlib import metadata

VERSION = "0.3.0"


def package_version(name: str) -> str | None:
    """NVIDIA publishes some packages under a name for each CUDA release."""
    for distribution in (name, f"{name}_cu13", f"{name}_cu12"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None
