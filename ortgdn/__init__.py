"""Fast kernels, graph fusion and export for Qwen hybrid models on ONNX Runtime."""

from ortgdn.errors import OrtgdnError
from ortgdn.library import build_info, library_path, register

__version__ = "0.1.0"
__all__ = ["OrtgdnError", "build_info", "library_path", "register"]
