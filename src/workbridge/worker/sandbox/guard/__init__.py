"""Keeps commands and file tools from leaving anything that the owner's programs run unasked.

A checkout's own git config and hooks are shadowed: commands get a private copy. Every other
auto-run file is quarantined: a content that the owner has not had becomes an approval request.
"""
