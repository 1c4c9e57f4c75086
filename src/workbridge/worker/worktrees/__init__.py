"""The checkouts of a workspace besides its own: conversation worktrees and lanes."""

# Lazy, so that importing `settings` does not import the whole package.
lazy from workbridge.worker.worktrees.resolver import WorktreeResolver

__all__ = ["WorktreeResolver"]
