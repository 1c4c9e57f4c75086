"""The commands with which the owner controls a running worker, through its control socket."""
