"""Relays and checks the requests of git's smart HTTP protocol."""
