"""One pass over a checkout, which finds each auto-run file and passes it to a `ContentJudge`.

A file is judged before anything that it refers to. So only accepted symlinks, includes and
`core.hooksPath` values extend the set of auto-run files.
"""

import os
from collections.abc import Callable
from pathlib import Path

from workbridge.worker.path_policy import GIT_COMMONDIR, GIT_CONFIG, GIT_HOOKS, GIT_WORKTREE_CONFIG
from workbridge.worker.sandbox.git import alternates, global_config, layout
from workbridge.worker.sandbox.git import config as git_config
from workbridge.worker.sandbox.git.config import ConfigEntry
from workbridge.worker.sandbox.guard import files, rules
from workbridge.worker.sandbox.guard.files import OPAQUE, SYMLINK, FileContent
from workbridge.worker.sandbox.guard.judge import FILE_MODES, REMOTE_SUFFIXES, ContentJudge
from workbridge.worker.sandbox.guard.store import GuardState, build_approval_key
from workbridge.worker.sandbox.guard.tree import TreeIndex
from workbridge.worker.sandbox.inside.protective_mounts import SHADOW_MOUNT_NAME

_MAX_LINK_DEPTH = 40
_GIT_NAMES = ("objects", "refs", GIT_COMMONDIR)


class Review:
    """`run` blocks. Its results are in the attributes, in `judge` and in `state`."""

    def __init__(self, tree: TreeIndex, state: GuardState, judge: ContentJudge) -> None:
        self._tree, self._state, self._judge = tree, state, judge
        self._visited: set[tuple[Path, str]] = set()
        self._relevant_paths: set[str] = set()
        self._relevant_directories: set[str] = set()
        self.git_directories: set[Path] = set()
        self.borrowed_directories: set[Path] = set()
        """The object directories outside the checkout that accepted alternates files name."""

    def run(self, common_directory: Path | None) -> None:
        """`common_directory` is the checkout's own git directory."""
        owner_entries = []
        for path in Path("/etc/gitconfig"), *global_config.list_config_files():
            owner_entries += self._visit_included_config(path, 0)
        git_directories = {common_directory} if common_directory else set()
        worktrees: list[tuple[Path, Path]] = []
        for directory in map(Path, sorted(self._tree.candidates)):
            names = {name.casefold(): name for name in files.list_names(directory)}
            auto_run_names = rules.AUTO_RUN_NAMES.intersection(names)
            if not (auto_run_names or ".git" in names or "head" in names):
                self._tree.candidates.discard(str(directory))
            if rules.DEPENDENCY_DIRECTORIES.isdisjoint(self._get_relative_parts(directory)):
                for name in auto_run_names:
                    self._visit_path(directory / names[name], name, rules.is_inert_settings_file)
            if ".git" in names and (target := self._visit_dot_git(directory / names[".git"])):
                worktrees.append((directory, target))
            if "head" in names:
                self._relevant_paths.update(f"{directory}/{name}" for name in _GIT_NAMES)
                if GIT_COMMONDIR in names or {"objects", "refs"} <= names.keys():
                    git_directories.add(directory)
        entries_by_directory = {}
        while git_directories:
            directory = git_directories.pop()
            entries_by_directory[directory] = self._visit_git_directory(directory)
            # Any other git directory may be tracked content, whose author is not the owner.
            if directory == common_directory or ".git" in directory.parts:
                self._visit_alternates(directory / "objects")
            if (
                directory.parent.name == "worktrees"
                and directory.parents[1] not in entries_by_directory
            ):
                git_directories.add(directory.parents[1])
            if worktree := dict(entries_by_directory[directory]).get("core.worktree"):
                worktrees.append(
                    (self._resolve_parent(directory / worktree / "_").parent, directory)
                )
        self.git_directories = set(entries_by_directory)
        # Hooks of a push run in the git directory, and all others in the working tree.
        for cwd, directory in (*worktrees, *((path, path) for path in entries_by_directory)):
            entries = [*owner_entries, *entries_by_directory.get(directory, ())]
            if directory.parent.name == "worktrees":
                entries += entries_by_directory.get(directory.parents[1], ())
            self._visit_configured_paths(cwd, entries)
        self._tree.relevant_paths = self._relevant_paths | self._judge.examined_paths
        self._tree.relevant_directories = self._relevant_directories
        self._state.accepted = self._judge.accepted_digests

    def _get_relative_parts(self, path: Path) -> tuple[str, ...]:
        root = self._tree.roots[0]
        return path.relative_to(root).parts if path.is_relative_to(root) else ()

    def _resolve_parent(self, path: Path, depth: int = 0) -> Path:
        """Return `path` without symlinks in its directory. Each of them is an auto-run file."""
        resolved = Path("/")
        for name in path.parent.parts[1:]:
            resolved = resolved.parent if name == ".." else resolved / name
            self._relevant_paths.add(str(resolved))
            if resolved.is_symlink() and depth < _MAX_LINK_DEPTH:
                link = self._judge.judge_file(resolved, name)
                if link and link.mode == SYMLINK:
                    target = resolved.parent / os.fsdecode(link.data)
                    resolved = self._resolve_parent(target / "_", depth + 1).parent
        return resolved.parent if path.name == ".." else resolved / path.name

    def _visit_path(
        self,
        path: Path,
        name: str,
        is_inert: Callable[[str], bool] = lambda name: False,
        *,
        is_recursive: bool = True,
    ) -> None:
        """Judge `path`, what it links to, and what it contains. `name` says what it is used as."""
        pending = [(path, name, 0)]
        while pending:
            path, name, depth = pending.pop()
            if is_inert(name) or name.endswith(files.REJECTED_SUFFIX) or depth > _MAX_LINK_DEPTH:
                continue
            path = self._resolve_parent(path)
            if (path, name.partition("/")[0]) in self._visited:
                continue
            self._visited.add((path, name.partition("/")[0]))
            content = self._judge.judge_file(path, name)
            if content and content.mode == SYMLINK:
                pending.append((path.parent / os.fsdecode(content.data), name, depth + 1))
            elif not content and is_recursive and self._tree.is_covered(path):
                self._relevant_directories.add(str(path))
                pending += [
                    (path / child, f"{name}/{child}", depth) for child in files.list_names(path)
                ]

    def _visit_hooks(self, directory: Path) -> None:
        if Path(os.path.normpath(directory)) in self._tree.roots:
            for name in rules.HOOK_NAMES:  # everything else there is ordinary work
                self._visit_path(directory / name, f"hooks/{name}")
        else:
            self._visit_path(directory, GIT_HOOKS, rules.is_inert_hook_file)

    def _visit_dot_git(self, path: Path) -> Path | None:
        """Judge a `.git` entry, and return the git directory that it selects."""

        def get_target(content: FileContent) -> Path:
            pointer = (
                content.data if content.mode == SYMLINK else content.data.removeprefix(b"gitdir: ")
            )
            return path.parent / os.fsdecode(pointer.partition(b"\0")[0].rstrip(b"\r\n"))

        def is_harmless(content: FileContent) -> bool:
            return content.mode != OPAQUE and self._judge.is_plain_covered_path(get_target(content))

        if not (content := self._judge.judge_file(path, str(path), is_harmless)):
            return path
        return self._resolve_parent(get_target(content) / "_").parent if content.data else None

    def _visit_git_directory(self, directory: Path) -> list[ConfigEntry]:
        """Judge the controls of `directory`, and return the entries of its configs."""

        def is_valid_commondir(content: FileContent) -> bool:
            # Git writes a relative path here, and libgit2 an absolute one.
            valid_values = (b"../..", os.fsencode(directory.parent.parent))
            return (
                directory.parent.name == "worktrees"
                and self._tree.is_covered(directory.parent.parent)
                and content.mode in FILE_MODES
                and content.data.rstrip(b"/\n") in valid_values
            )

        self._judge.judge_file(directory / GIT_COMMONDIR, str(directory), is_valid_commondir)
        self._visit_hooks(directory / GIT_HOOKS)
        # `git rebase --continue` and `git cherry-pick --continue` run what these name.
        self._judge.judge_rebase_todo(
            self._resolve_parent(directory / "rebase-merge/git-rebase-todo")
        )
        for name in "rebase-merge/strategy", "sequencer/opts":
            self._judge.judge_file(self._resolve_parent(directory / name), name, rules.has_no_path)
        entries = []
        for name in GIT_CONFIG, GIT_WORKTREE_CONFIG:
            path = directory / name
            # `cp -r` of a shadowed config yields this symlink, and a copy of its target.
            link = FileContent(SYMLINK, os.fsencode(f"{SHADOW_MOUNT_NAME}/{name}"))
            if self._tree.is_covered(path) and self._judge.read_file(path, GIT_CONFIG) == link:
                path = self._resolve_parent(directory / SHADOW_MOUNT_NAME / name)
            content = self._judge.judge_config(path, directory)
            if content and content.mode == SYMLINK:
                entries += self._visit_included_config(path, 0)
            elif content:
                entries += self._expand_includes(directory / name, content.data, 0)
        return entries

    def _visit_alternates(self, object_directory: Path) -> None:
        """Judge the alternates file, and add its external entries to `borrowed_directories`."""

        def get_external_keys(content: FileContent) -> dict[str, Path]:
            return {
                build_approval_key(alternates.ALTERNATES_FILE, str(entry)): entry
                for entry in alternates.parse_alternates(object_directory, content.data)
                if not self._tree.is_covered(entry)
            }

        def is_harmless(content: FileContent) -> bool:
            is_approved = self._state.approved_keys.issuperset(get_external_keys(content))
            return content.mode in FILE_MODES and is_approved

        path = self._resolve_parent(object_directory / alternates.ALTERNATES_FILE)
        # The name has the directory, because the entries may be relative to it.
        content = self._judge.judge_file(path, str(object_directory), is_harmless)
        if content and content.mode in FILE_MODES:
            entries_by_key = get_external_keys(content)
            self._state.approved_keys.update(entries_by_key)
            self.borrowed_directories.update(entries_by_key.values())

    def _visit_included_config(self, path: Path, depth: int) -> list[ConfigEntry]:
        self._visit_path(path, "include", is_recursive=False)
        data = layout.read_small_file(Path(os.path.realpath(path)))
        return self._expand_includes(path, data, depth) if data else []

    def _expand_includes(self, path: Path, data: bytes, depth: int) -> list[ConfigEntry]:
        """Return the entries of `data` and of all that it includes, whatever the conditions."""
        entries = git_config.parse_config(data) or []
        for key, value in list(entries):
            if git_config.is_include_key(key) and depth < git_config.MAX_INCLUDE_DEPTH:
                included_path = path.parent / os.path.expanduser(value)
                entries += self._visit_included_config(included_path, depth + 1)
        return entries

    def _visit_configured_paths(self, cwd: Path, entries: list[ConfigEntry]) -> None:
        for key, value in entries:
            if key == "core.hookspath":
                hooks_directory = cwd / os.path.expanduser(value)
                # Husky's hooks in `.husky/_` run the scripts in `.husky`.
                self._visit_hooks(
                    hooks_directory.parent if hooks_directory.name == "_" else hooks_directory
                )
            elif (remote := rules.get_local_remote(key, value)) is not None:
                for suffix in REMOTE_SUFFIXES:
                    self._resolve_parent(cwd / f"{remote}{suffix}" / "_")
        for program in rules.iterate_program_paths(entries):
            self._visit_path(cwd / os.path.expanduser(program), program, is_recursive=False)
