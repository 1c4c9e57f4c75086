"""`search_text` and `list_files`, which share one directory walk by ripgrep."""
