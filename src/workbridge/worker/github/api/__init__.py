"""Relays and checks the REST and GraphQL requests of `gh`."""
