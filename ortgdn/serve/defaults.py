"""What the command, `create_app` and the replicas share. It needs no extra."""

QUEUE = 256
STORE_BYTES = 256 * 2**20
DRAIN_SECONDS = 60
KEY_VARIABLE = "ORTGDN_API_KEY"
