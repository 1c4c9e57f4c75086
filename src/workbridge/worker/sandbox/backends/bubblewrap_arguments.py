"""Translates a `FileView` into bubblewrap's command line."""

from pathlib import Path

from workbridge.worker.sandbox.file_view import FileView, MountAccess, list_lineage
from workbridge.worker.sandbox.inside.private_directories import PRIVATE_HOME, TEMPORARY_DIRECTORIES
from workbridge.worker.sandbox.inside.protective_mounts import PIN_DIRECTORY
from workbridge.worker.sandbox.inside.wire import PrivateDirectorySetup
from workbridge.worker.sandbox.plan import INSIDE_PACKAGE
from workbridge.worker.sandbox.storage import SandboxDirectories

# Paths inside the sandbox.
RUN_DIRECTORY = Path("/run/workbridge")
CODE_DIRECTORY = Path("/run/zygote")
"""Contains the package `inside`."""

type _MountOptions = dict[Path, list[str | Path]]
"""For each mount point, the bubblewrap option and the source that precede it."""


def build_arguments(
    view: FileView,
    directories: SandboxDirectories,
    home: Path | None,
    extra_directories: dict[Path, Path],
) -> tuple[list[str], list[PrivateDirectorySetup]]:
    """Return bubblewrap's options, and the temporary directories that the zygote must mount.

    `home` is the path at which the zygote will mount the private HOME. `extra_directories` maps
    further mount points to private host directories.
    """
    # The zygote creates the network namespace: in bubblewrap's it could not bind a privileged port.
    arguments = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    arguments += ["--cap-add", "ALL", "--as-pid-1", "--new-session", "--chdir", "/"]

    private_directories = {
        Path(PRIVATE_HOME): directories.home,
        **dict.fromkeys(map(Path, TEMPORARY_DIRECTORIES), directories.tmp),
        Path("/dev/shm"): directories.shm,
    }
    mounts: _MountOptions = {
        # The zygote covers this with its own. `--proc` may lock mounts over parts of it, after
        # which the kernel refuses another: that happens if the worker's user maps to real root.
        Path("/proc"): ["--bind", "/proc"],
        Path("/dev"): ["--dev"],
        **{path: ["--bind", host_path] for path, host_path in private_directories.items()},
        **{path: ["--bind", host_path] for path, host_path in extra_directories.items()},
        RUN_DIRECTORY: ["--ro-bind", directories.run],
        CODE_DIRECTORY / INSIDE_PACKAGE.name: ["--ro-bind", INSIDE_PACKAGE],
        Path("/etc/passwd"): ["--ro-bind", directories.run / "passwd"],
        **_build_view_mounts(view),
    }
    if home:
        mounts[home] = ["--tmpfs"]
    setups = []
    for path in map(Path, TEMPORARY_DIRECTORIES):
        if path not in view.rules and (setup := _build_temporary_setup(path, set(mounts))):
            # The zygote covers `PIN_DIRECTORY`, so commands cannot reach this path.
            (directories.run / Path(setup["source"]).relative_to(RUN_DIRECTORY)).mkdir()
            mounts[Path(setup["source"])], mounts[path] = mounts[path], ["--tmpfs"]
            setups.append(setup)
    # Parent directories that bubblewrap creates implicitly may be closed to the commands' user.
    for parent in {parent for path in mounts for parent in list_lineage(path)[1:-1]}:
        mounts.setdefault(parent, ["--dir"])
    for path in sorted(mounts):
        arguments += map(str, (*mounts[path], path))
    # Each of these is a tmpfs, so a command that could write to it could exhaust memory.
    hidden_directories = [path for path, option in mounts.items() if option == ["--tmpfs"]]
    for path in (*hidden_directories, Path("/dev"), Path("/")):
        arguments += ["--remount-ro", str(path)]
    return arguments, setups


def _build_view_mounts(view: FileView) -> _MountOptions:
    mounts: _MountOptions = {}
    for path, access in view.rules.items():
        parent_access = view.get_access(path.parent) if path != path.parent else MountAccess.HIDDEN
        if access is MountAccess.HIDDEN:
            if parent_access is not MountAccess.HIDDEN and path.is_dir():
                mounts[path] = ["--tmpfs"]
        elif access is not parent_access:
            option = "--bind" if access is MountAccess.WRITE else "--ro-bind"
            mounts[path] = ["--dev-bind" if Path("/dev") in path.parents else option, path]
    for link, target in view.links.items():
        if view.get_access(link) is MountAccess.HIDDEN:
            mounts[link] = ["--symlink", target]
    return mounts


def _build_temporary_setup(
    directory: Path, mount_points: set[Path]
) -> PrivateDirectorySetup | None:
    """Return None if none of `mount_points` is beneath `directory`."""
    nested_paths = {path for path in mount_points if directory in list_lineage(path)[1:]}
    paths = [
        path.relative_to(directory)
        for path in nested_paths
        if nested_paths.isdisjoint(list_lineage(path)[1:])
    ]
    if not paths:
        return None
    return PrivateDirectorySetup(
        path=str(directory),
        source=f"{PIN_DIRECTORY}/{'-'.join(directory.parts[1:])}",
        mounts=sorted(map(str, paths)),
        fixed_directories=sorted({str(parent) for path in paths for parent in path.parents[:-1]}),
        merged_directories=[],
        files={},
    )
