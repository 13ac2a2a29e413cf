"""Linear layers as the block multiplies by them: dense or 4-bit weights, each with or without LoRA."""
