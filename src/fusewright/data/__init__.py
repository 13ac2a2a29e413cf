"""The one reader behind every command's `--data`."""
