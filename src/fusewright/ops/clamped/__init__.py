"""The clamped SwiGLU of gpt-oss, with FP8 scales."""
