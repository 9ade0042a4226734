"""What `fuse` does around the passes: finding, writing and trying files, and reporting."""
