"""Lets the owner change a running worker, through a socket in the state directory.

`server` accepts a request, and `controller` carries it out. `decisions` translates `allow` and
`deny` into changes of settings, `configuration` derives the worker's settings from its sources with
those changes, and `settings_file` edits the TOML file.
"""
