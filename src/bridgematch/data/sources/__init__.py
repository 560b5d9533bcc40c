"""The kinds of `data` that a run can have: their settings, and how each is loaded."""
