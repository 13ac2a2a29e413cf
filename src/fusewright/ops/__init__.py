"""The fused ops, one folder for each family. The public functions are exported from `fusewright` itself."""
