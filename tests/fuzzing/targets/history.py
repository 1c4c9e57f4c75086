"""History's patches and merges, and its readers of git's index, refs and ignore rules."""

import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.fuzzing.fuzzer import Target
from workbridge.worker.history.checkout import git_files
from workbridge.worker.history.checkout.ignore import IgnoreRules, RuleContext
from workbridge.worker.history.checkout.states import Change, Kind, State
from workbridge.worker.history.patch import build_diff, summarize_changes
from workbridge.worker.history.undo.merge import MergeConflictError, merge_contents

SEPARATOR = b"<>"
# Each content is its own digest.
CONTENT_STORE = SimpleNamespace(read_bytes=bytes)


def create_state(content):
    return State(Kind.FILE, 0o644, len(content), content)


def split_fields(data, count):
    return [*data.split(SEPARATOR, count - 1), *[b""] * count][:count]


def create_index(version, object_format):
    """Return an index that git wrote. It has no timestamps, so it is the same in every run."""
    object_id = "1" * {"sha1": 40, "sha256": 64}[object_format]
    paths = ("README.md", "build/kept/a.c", "build/kept/b.c", "src/main.py")
    with tempfile.TemporaryDirectory() as directory:
        for arguments in (
            ["init", "-q", "--template=", f"--object-format={object_format}"],
            ["update-index", "--add", f"--index-version={version}", "--index-info"],
            ["write-tree", "--missing-ok"],
        ):
            entries = "".join(f"100644 {object_id}\t{path}\n" for path in paths).encode()
            subprocess.run(
                ["git", *arguments], cwd=directory, input=entries, capture_output=True, check=True
            )
        return Path(directory, ".git/index").read_bytes()


def format_patch(data):
    path, old, new = split_fields(data, 3)
    changes = [Change(path, create_state(old), create_state(new))]
    summarize_changes(CONTENT_STORE, changes, overlapped=False, warnings=[])
    limits = {"cursor": 0, "max_files": 10, "max_bytes": 2**20}
    options = {"can_read": None, "stat_only": False, "overlapped": False, "hash_name": "sha1"}
    build_diff(CONTENT_STORE, "operation", changes, **limits, **options)


def merge_text(data):
    merge_contents(b"file", *split_fields(data, 3), Path(tempfile.gettempdir()))


def merge_packed_refs(data):
    merge_contents(b".git/packed-refs", *split_fields(data, 3), None)


def read_and_merge_index(data):
    """Merging an index with itself must keep its entries."""
    if not (index := git_files.parse_index(data)):
        return False
    index.get_latest_mtime(2**31)
    assert git_files.parse_index(index.remove_caches()).digest == index.digest
    merged = git_files.parse_index(merge_contents(b".git/index", data, data, data, None))
    assert sorted(merged.iterate_entries()) == sorted(index.iterate_entries())
    return True


def match_ignore_rules(data):
    states = {b".gitignore": create_state(data), b".git/index": create_state(INDEXES[0])}
    rules = IgnoreRules(RuleContext(bytes, b"", frozenset(), b"/root", b".git", b".git"), states)
    for directory in b"build/kept", b"build/x", b"src/a b/node_modules", b"a" * 255:
        rules.is_ignored(directory)


def classify_git_path(path):
    if git_path := git_files.parse_git_path(path[:4096]):  # PATH_MAX
        _ = git_path.is_object, git_path.is_index, git_path.is_temporary, git_path.is_auxiliary


INDEXES = [create_index(2, "sha1"), create_index(4, "sha1"), create_index(4, "sha256")]
TEXT = b"".join(b"line %d\n" % number for number in range(12))
VERSIONS = TEXT, TEXT.replace(b"line 1\n", b"one\r\n"), TEXT.replace(b"line 11\n", b"end")
PATCH_INPUTS = [SEPARATOR.join([b"a b/\xc3\xa9", *VERSIONS[1:]]), b"image<>\0\1\2<>\0\xff"]
REFS = b"# pack-refs with: peeled\n%b refs/tags/v1\n^%b\n" % (b"a" * 40, b"b" * 40)
REF_VERSIONS = REFS, REFS + b"c" * 40 + b" refs/heads/a\n", REFS + b"d" * 40 + b" refs/heads/b\n"
IGNORE_RULES = b"# comment\n/build/\n!build/kept\n**/node_modules\nsrc/**/[a-c]?*\\ \na/**\n*a*b\n"
GIT_PATHS = [b"a/.git/modules/b/c/objects/ab/tmp_obj", b".git/worktrees/a/logs/HEAD.lock"]
CONFLICT = (MergeConflictError,)

TARGETS = [
    Target(format_patch, PATCH_INPUTS, input_count=100),
    Target(merge_text, [SEPARATOR.join(VERSIONS)], CONFLICT, input_count=20),
    Target(merge_packed_refs, [SEPARATOR.join(REF_VERSIONS)], CONFLICT),
    Target(read_and_merge_index, INDEXES, CONFLICT),
    Target(match_ignore_rules, [IGNORE_RULES], input_count=80),
    Target(classify_git_path, GIT_PATHS),
]
