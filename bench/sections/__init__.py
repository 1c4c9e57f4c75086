"""The benchmark's sections. `python -m bench` discovers every module in this package.

A section is a module that defines `async def run_section(harness)`, which receives a new
`ProcessHarness`. It prints tables and records targets with `bench.report`, and follows `--quick`
and `--rows` with `bench.options`. The first line of its docstring is its description.
"""
