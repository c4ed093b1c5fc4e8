"""What profiling, splitting and serving share: ONNX models, their batches and their sessions."""
