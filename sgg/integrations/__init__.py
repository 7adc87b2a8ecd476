"""Adapters for ONNX and detectron2."""
