"""Local image-to-image maps: `patch_map`."""
