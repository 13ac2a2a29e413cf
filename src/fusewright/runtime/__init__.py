"""Device facts, settings, errors, dispatch and kernel launch: what every op stands on."""
