"""A sandbox's private loopback, and the sockets that listen inside it."""
