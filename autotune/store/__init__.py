"""The study file. This is the only code with SQL."""
