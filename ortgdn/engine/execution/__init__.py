"""Running steps on a device: their inputs, sessions, buffers and CUDA graphs."""
