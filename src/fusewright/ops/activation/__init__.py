"""Gated activations: SwiGLU, GeGLU and SiTU-GLU."""
