"""Kimi Delta Attention and the gated delta rule."""
