"""Sends requests to a server and times them."""
