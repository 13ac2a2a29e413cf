"""The one reader behind every command's `--data`. It imports neither PyTorch nor the rest of fusewright."""
