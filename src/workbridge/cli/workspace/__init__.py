"""The commands that run and inspect operations in a workspace, through the SDK."""
