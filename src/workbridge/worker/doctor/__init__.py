"""The checks of `workbridge doctor`. They do not affect a running worker."""
