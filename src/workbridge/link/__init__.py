"""The WebSocket between a gateway and a worker."""
