"""Plans and applies an undo."""
