"""Which settings to try, and which not to."""
