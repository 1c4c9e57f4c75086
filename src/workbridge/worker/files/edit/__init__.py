"""`edit_file` and `preview_edit`: matching old text, building new text, reporting conflicts."""
