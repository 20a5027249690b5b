"""Modules that run without a compiler."""
