"""The worker's identity and its outbound connection to the gateway."""
