"""The int8 key-value cache. Its modules import transformers, so `import fusewright` must not reach them."""
