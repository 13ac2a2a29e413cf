"""The int8 ops' triton backend."""
