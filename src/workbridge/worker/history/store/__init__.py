"""The database and the content files that hold the manifest and the log."""
