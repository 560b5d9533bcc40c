"""Data on its way in and out: files, toy sets, columns and scaling."""
