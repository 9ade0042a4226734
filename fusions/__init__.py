"""Graph passes that put the library's ops into a model."""
