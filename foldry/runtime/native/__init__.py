"""Machine code that the runtime writes for itself, and its way into the process."""
