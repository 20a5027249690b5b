"""Schedule records, and the rules that choose one for a kernel and its sizes."""
