"""Batch scoring, the server, NVIDIA Triton and the client."""
