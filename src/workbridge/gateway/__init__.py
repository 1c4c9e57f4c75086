"""The gateway: accepts calls over HTTP, queues them and dispatches them to workers."""
