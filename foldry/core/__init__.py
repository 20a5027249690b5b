"""Types, errors, sizes and trees, which every layer shares."""
