"""The Python SDK. It is written once, as coroutines; `blocking` runs them without an event loop."""
