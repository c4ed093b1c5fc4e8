"""ONNX models: importing, profiling, splitting and serving. Extras are imported on first use."""

from tensorlogic._extras import needing
from tensorlogic._files import StrPath


def local_path(source: StrPath) -> StrPath:
    """Downloads an `hf://` file."""
    if not (isinstance(source, str) and source.startswith("hf://")):
        return source
    with needing("onnx"):
        from tensorlogic.onnx.hub import download
    return download(source)
