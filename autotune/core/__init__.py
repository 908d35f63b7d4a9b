"""The values that pass between the layers. They are frozen, and hold no store and no engine."""
