"""`attention` inside transformers models."""
