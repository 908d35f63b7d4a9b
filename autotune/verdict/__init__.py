"""What the measurements show, as a pure function of the study."""
