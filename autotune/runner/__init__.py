"""One launch: an engine under the guard, and passes replayed against it."""
