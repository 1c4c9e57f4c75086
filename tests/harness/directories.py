"""Inspects a directory in which a running daemon creates and deletes files."""

from contextlib import suppress


def map_files(directory, function):
    """Return `function(path)` by path, for each non-empty regular file that still exists."""
    results = {}
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file() and path.stat().st_size:
                results[path] = function(path)
    return results


def find_files_containing(directory, text):
    matches = map_files(directory, lambda path: text.encode() in path.read_bytes())
    return [path for path, is_match in matches.items() if is_match]


def get_total_size(directory):
    return sum(map_files(directory, lambda path: path.stat().st_size).values())
