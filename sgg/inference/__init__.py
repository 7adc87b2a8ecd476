"""Inference on splits, image files and in-memory images, with torch or ONNX Runtime."""
