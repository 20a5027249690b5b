"""Running Python code on stand-ins for arrays, to learn what it computes."""
