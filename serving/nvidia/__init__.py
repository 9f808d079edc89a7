"""NVIDIA Triton Inference Server: `repository` writes its models, and `backend` runs inside it."""
