"""A prompt's images and videos: the caller's thread reads them, and another runs the tower."""
