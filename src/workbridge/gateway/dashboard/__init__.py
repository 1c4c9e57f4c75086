"""The dashboard's data (`overview`) and its page (`static/`)."""
