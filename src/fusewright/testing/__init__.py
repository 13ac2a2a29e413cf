"""Checks that the test suite and `fusewright bench` share."""
