"""Records what each mutating operation changes in a checkout, and shows or reverts it.

`engine.History` does the work, and blocks. `service.HistoryService` connects it to the worker. The
design is in docs/internals/history.md.
"""
