"""Running the stages that `split` wrote, on threads or on Dask."""

from tensorlogic.onnx.serving.pipeline import Pipeline

__all__ = ["Pipeline"]
