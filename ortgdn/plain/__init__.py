"""Running a decoder's own, padded graph in a plain session, without the engine."""
