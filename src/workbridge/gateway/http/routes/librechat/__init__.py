"""The routes whose contract LibreChat defines, other than `execute`."""
