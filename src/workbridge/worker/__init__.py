"""The worker: connects to a gateway, and runs the operations that the gateway dispatches to it."""
