"""The `bridgematch` command: one file for each of its commands, and the hand-over to Hydra."""
