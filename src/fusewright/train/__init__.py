"""Short training runs: the step that the demo and the benchmarks share, and the models they use."""
