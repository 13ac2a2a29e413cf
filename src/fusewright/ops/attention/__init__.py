"""Attention, sent to the best kernel that already exists."""
