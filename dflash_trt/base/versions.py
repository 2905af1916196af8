"""What is installed."""

from importlib import metadata

VERSION = "0.4.0"
_TENSORRT_PACKAGES = ("polygraphy", "tensorrt", "tensorrt_rtx", "tensorrt_llm")
KERNEL_PACKAGES = ("torch", "onnxruntime", "triton", "fla-core", "humming-kernels", *_TENSORRT_PACKAGES)


def package_version(name: str) -> str | None:
    """Give a package's installed version. NVIDIA publishes some under a name for each CUDA release."""
    for distribution in (name, f"{name}_cu13", f"{name}_cu12"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None
