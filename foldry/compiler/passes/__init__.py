"""Rewrites of a kernel that a schedule or a target selects."""
