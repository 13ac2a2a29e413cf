"""Divergences between a student and a teacher."""
