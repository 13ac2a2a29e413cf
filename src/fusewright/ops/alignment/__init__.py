"""Preference and reinforcement losses, as formulas over log-probabilities."""
