"""Other libraries' names and signatures over fusewright's ops, so that switching changes only an import."""
