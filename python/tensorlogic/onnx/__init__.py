"""ONNX models: importing, profiling, splitting and serving. Extras are imported on first use."""
