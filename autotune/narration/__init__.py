"""What a run says while it goes: its plan, and each step. Unlike a report, this asks the planner."""
