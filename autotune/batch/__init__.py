"""`autotune run`: the user's own batch job, guarded and resumable, and tuned on its real answers."""
