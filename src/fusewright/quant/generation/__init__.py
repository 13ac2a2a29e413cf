"""Generation for one sequence, with decoding replayed as a CUDA graph. Its modules import transformers."""
