"""A study: its plan, its search, the confirmation and the verdict."""
