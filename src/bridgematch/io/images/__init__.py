"""Image file formats and colour profiles."""
