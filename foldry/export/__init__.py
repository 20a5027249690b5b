"""Graphs as an object file and a header, for programs that have no Python."""
