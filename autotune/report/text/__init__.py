"""A study in plain words. The terminal, the report and the dashboard all say the same."""
