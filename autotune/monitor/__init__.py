"""Reads the metrics of a vLLM that somebody else runs, and sends it no load."""
