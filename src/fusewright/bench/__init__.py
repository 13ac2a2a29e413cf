"""`fusewright bench`: checks, then races PyTorch, `torch.compile` and the installed peers."""
