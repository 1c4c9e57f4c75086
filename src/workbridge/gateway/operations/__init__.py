"""What a request does: admit, wait for, cancel and view operations."""
