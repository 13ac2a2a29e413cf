"""Patching Hugging Face models. Nothing here imports transformers or names a model."""
