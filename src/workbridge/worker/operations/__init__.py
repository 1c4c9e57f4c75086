"""An operation on the worker, from its start frame to its acknowledged report."""
