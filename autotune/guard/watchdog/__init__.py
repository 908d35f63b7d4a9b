"""The process that starts a command, watches the host's memory and ends the command's whole tree.

It runs as `python -I -S`, with this folder imported as a top-level package. So its modules use the
standard library and relative imports only. `autotune.guard.guarded` is the other end.
"""
