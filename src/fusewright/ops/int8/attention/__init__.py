"""Attention that reads an int8 cache, and the step that writes one."""
