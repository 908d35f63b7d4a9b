"""The places where a launch can run: this process, another one, or a Ray node."""
