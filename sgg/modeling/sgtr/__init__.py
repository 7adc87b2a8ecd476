"""SGTR: Li, Zhang and He, "End-to-end Scene Graph Generation with Transformer" (CVPR 2022)."""
