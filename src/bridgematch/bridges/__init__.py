"""Fitted bridges and their file. Nothing here imports Lightning."""
