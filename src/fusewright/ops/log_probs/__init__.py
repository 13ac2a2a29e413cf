"""`linear_log_probs`, on which the per-token losses are built."""
