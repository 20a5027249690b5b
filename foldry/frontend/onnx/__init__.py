"""ONNX models as graphs, and ONNX's backend interface."""

from foldry.frontend.onnx.backend import Backend
from foldry.frontend.onnx.importer import from_onnx

__all__ = ["Backend", "from_onnx"]
