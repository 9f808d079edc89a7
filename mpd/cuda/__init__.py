"""Inference on a CUDA device."""
