"""Every tool through every interface: the p50 in ms, on SQLite / on PostgreSQL."""

import itertools
import random
import time
from contextlib import AsyncExitStack
from functools import cache, partial

from bench.adapters import CLI, HTTP, McpInterface, connect_interfaces
from bench.deployments import POSTGRES, SQLITE, format_by_store, run_on_each_store
from bench.options import is_selected, scale
from bench.report import collect_table, record_maximum, record_time_ratio
from bench.sample_data import create_source_tree, generate_source_text, get_source_path
from bench.timing import get_milliseconds_since, measure_medians

KB, MB = 10**3, 10**6
TREE_SIZES = 100, 1000, 10_000
CHANGE_SIZES = 3, 30, 300
ECHO_LABEL = "`echo hi`"

get_text = cache(generate_source_text)
_versions = itertools.count()


async def time_result(awaitable):
    """Return the duration and the result of `awaitable`, so that its check is not timed."""
    start_time = time.perf_counter()
    result = await awaitable
    return get_milliseconds_since(start_time), result


# Each `time_*` function makes one checked call of `method`, and returns its duration.


async def time_echo(method, deployment, size):
    duration, stdout = await time_result(method("echo hi"))
    assert stdout == "hi\n", stdout
    return duration


async def time_output(method, deployment, size):
    duration, stdout = await time_result(method(f"cat text/{size}"))
    expected = get_text(size)
    if isinstance(method.__self__, McpInterface):
        stdout, expected = (text[:1000] + text[-1000:] for text in (stdout, expected))
    assert stdout == expected
    return duration


async def time_stdin(method, deployment, size):
    duration, stdout = await time_result(method("wc -l", get_text(size)))
    assert int(stdout) == get_text(size).count("\n")
    return duration


async def time_read(method, deployment, size):
    lines = get_text(size).splitlines(keepends=True)
    duration, text = await time_result(method(f"text/{size}", len(lines) - 99))
    assert text == "".join(lines[-100:])
    return duration


async def time_write(method, deployment, size):
    text = f"version = {next(_versions)}\n{get_text(size)}"
    duration, _ = await time_result(method(f"written/{size}", text))
    assert (deployment.root / f"written/{size}").read_text() == text
    return duration


def generate_edit(path):
    """Return the first line of `path`, its replacement, and the edited text."""
    old_line, _, body = path.read_text().partition("\n")
    new_line = f"version = {next(_versions)}"
    return old_line, new_line, f"{new_line}\n{body}"


async def time_edit(method, deployment, size):
    old_line, new_line, expected = generate_edit(path := deployment.root / f"written/{size}")
    duration, _ = await time_result(method(f"written/{size}", old_line, new_line))
    assert path.read_text() == expected
    return duration


async def time_preview(method, deployment, size):
    old_line, new_line, expected = generate_edit(deployment.root / f"written/{size}")
    duration, text = await time_result(method(f"written/{size}", old_line, new_line))
    compared = slice(4000 if isinstance(method.__self__, McpInterface) else None)
    assert text[compared] == expected[compared]
    return duration


async def time_search(method, deployment, size):
    duration, paths = await time_result(method(f"function_{size - 1}(", f"tree{size}"))
    assert paths == [f"tree{size}/{get_source_path(size - 1)}"], paths
    return duration


async def time_listing(method, deployment, size):
    duration, paths = await time_result(method(f"tree{size}"))
    assert paths == sorted(f"tree{size}/{get_source_path(number)}" for number in range(size))
    return duration


async def time_upload(method, deployment, size):
    (source := deployment.root.parent / "local").write_bytes(data := random.randbytes(size))
    duration, _ = await time_result(method(source, f"written/{size}.bin"))
    assert (deployment.root / f"written/{size}.bin").read_bytes() == data
    return duration


async def time_download(method, deployment, size):
    (destination := deployment.root.parent / "local").unlink(missing_ok=True)
    duration, _ = await time_result(method(f"text/{size}", destination))
    assert destination.read_text() == get_text(size)
    return duration


async def change_files(deployment, file_count):
    """Give `file_count` files a new content, and return the line that each of them starts with.

    The JWT's principal changes them, because the owner's interfaces may see its work too.
    """
    line = f"version {next(_versions)} of"
    await deployment.jwt_client.call_command(
        f"for n in {{1..{file_count}}}; do echo {line} $n > changed/$n; done"
    )
    return line


async def time_diff(method, deployment, size):
    line = await change_files(deployment, size)
    duration, patch = await time_result(method())
    is_shortened = isinstance(method.__self__, McpInterface)
    assert patch.count(f"\n+{line}") == (min(size, 100) if is_shortened else size), patch
    return duration


async def time_undo(method, deployment, size):
    paths = [deployment.root / f"changed/{number + 1}" for number in range(size)]
    expected = [path.read_text() for path in paths]
    await change_files(deployment, size)
    duration, _ = await time_result(method())
    assert [path.read_text() for path in paths] == expected
    return duration


async def time_overview(expected_text, method, deployment, size):
    await change_files(deployment, 1)
    duration, text = await time_result(method())
    assert expected_text in text, text
    return duration


def list_rows():
    """Yield each row's label, adapter method, timing function, size and sample count."""
    yield ECHO_LABEL, "run_command", time_echo, None, 15
    text_sizes, transfer_sizes = (4 * KB, 100 * KB, MB), (4 * KB, MB, 10 * MB)
    for template, method_name, function, sizes in [
        ("A command printing {bytes}", "run_command", time_output, (25 * KB, 250 * KB)),
        ("A command reading {bytes}", "run_with_stdin", time_stdin, text_sizes),
        ("Read the last 100 lines of {bytes}", "read_lines", time_read, transfer_sizes),
        ("Write {bytes}", "write_text", time_write, text_sizes),
        ("Edit {bytes}", "edit_text", time_edit, text_sizes),
        ("Preview an edit of {bytes}", "preview_edit", time_preview, text_sizes),
        ("Search {count:,} files", "search_paths", time_search, TREE_SIZES),
        ("List all of {count:,} files", "list_paths", time_listing, TREE_SIZES),
        ("Upload {bytes}", "upload_file", time_upload, transfer_sizes),
        ("Download {bytes}", "download_file", time_download, transfer_sizes),
        ("Diff {count} files", "diff_latest", time_diff, CHANGE_SIZES),
        ("Undo {count} files", "undo_latest", time_undo, CHANGE_SIZES),
    ]:
        for size, sample_count in zip(sizes, (5, 3, 3), strict=False):
            byte_text = f"{size // MB} MB" if size >= MB else f"{size // KB} KB"
            label = template.format(bytes=byte_text, count=size)
            yield label, method_name, function, size, sample_count
    yield "List changes", "list_changes", partial(time_overview, "changed/"), None, 5
    yield "List operations", "list_operations", partial(time_overview, "changed/"), None, 5
    yield "List workspaces", "list_workspaces", partial(time_overview, "repo"), None, 5


def populate_root(rows, root):
    """Create the inputs of `rows`."""
    for name in "text", "written", "changed":
        (root / name).mkdir()
    for number in range(max(CHANGE_SIZES)):
        (root / f"changed/{number + 1}").write_text(f"start of {number}\n")
    for _, _, function, size, _ in rows:
        if function in (time_search, time_listing):
            create_source_tree(root / f"tree{size}", size)
        elif function in (time_output, time_read, time_download):
            (root / f"text/{size}").write_text(get_text(size))
        elif function in (time_edit, time_preview):
            (root / f"written/{size}").write_text(f"version = none\n{get_text(size)}")


async def run_section(harness):
    if not (rows := [row for row in list_rows() if is_selected(row[0])]):
        return
    async with (
        run_on_each_store(harness, partial(populate_root, rows)) as deployments,
        AsyncExitStack() as stack,
    ):
        interfaces = {
            store: await connect_interfaces(harness, deployment, stack)
            for store, deployment in deployments.items()
        }
        names = list(interfaces[SQLITE])
        table = stack.enter_context(collect_table(["p50, ms", *names]))
        for index, (label, method_name, function, size, sample_count) in enumerate(rows):
            for deployment in deployments.values():
                deployment.renew_jwt()
            calls = {
                (store, name): partial(function, method, deployments[store], size)
                for store, adapters in interfaces.items()
                for name, adapter in adapters.items()
                if (method := getattr(adapter, method_name, None))
            }
            # A smaller size has warmed the method up, unless this is its first row.
            is_first_size = index == 0 or rows[index - 1][1] != method_name
            p50 = await measure_medians(
                calls,
                count=scale(sample_count),
                pause_seconds=0.005,
                warm_up_count=int(is_first_size),
            )
            table.append([label, *(format_by_store(p50, name) for name in names)])
            if label == ECHO_LABEL:
                postgres_label = f"{label} on PostgreSQL, against SQLite"
                record_time_ratio(postgres_label, p50[POSTGRES, HTTP], p50[SQLITE, HTTP], 2)
                record_maximum("`workbridge exec`", p50[SQLITE, CLI], 250, " ms")
