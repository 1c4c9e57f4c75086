"""The code of the zygote and the supervisors, which run inside a sandbox.

It runs under `python -I -S` with only this package added to `sys.path`, so it uses only the
standard library and relative imports.
"""
