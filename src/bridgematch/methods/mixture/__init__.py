"""Light SB and Light SBB."""
