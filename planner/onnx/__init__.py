"""Importing ONNX models into the operation graph. The `onnx` package loads only when used."""
