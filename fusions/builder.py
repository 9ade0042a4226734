"""The former home of `ortgdn.graph.builder`."""

from ortgdn.graph.builder import END, Builder, Dim, dims_of, dtype_of, typed

__all__ = ["END", "Builder", "Dim", "dims_of", "dtype_of", "typed"]
