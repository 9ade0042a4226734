"""What `ortgdn fuse` does around the passes: reading, writing and trying files."""
