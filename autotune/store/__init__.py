"""The database of studies. This is the only code with SQL."""
