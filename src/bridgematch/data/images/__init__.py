"""Image sets: listing, decoding to tensors, streaming and writing."""
