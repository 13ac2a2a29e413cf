"""What the ops on an output head share: its checks, its labels, and the loops that never hold all its logits."""
