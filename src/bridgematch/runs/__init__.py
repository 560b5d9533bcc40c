"""A run: its folder, its log, and how it resumes."""
