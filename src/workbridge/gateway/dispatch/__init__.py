"""Each worker's queue and link, and the state transitions of its operations."""
