"""The load benchmark: the server beside the bare engine, on the same requests.

Run it as `python -m ortgdn.serve.load DIR`.
"""
