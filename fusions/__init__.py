"""Graph passes that put the library's ops into a model. `pipeline` lists them in order."""
