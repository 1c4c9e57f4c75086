"""Describes and serves a repository's instructions for agents: `AGENTS.md` or `CLAUDE.md`."""

import codecs
import hashlib
import logging
from functools import lru_cache
from typing import Literal

from workbridge import logs
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.offer import MAX_INSTRUCTION_BYTES, Instructions
from workbridge.protocol.results import ReadResult
from workbridge.protocol.tools import ReadFile
from workbridge.worker.files.safe_open import Directory, open_for_reading, resolve_path
from workbridge.worker.workdir import Workdir


def describe_instructions(workdir: Workdir) -> Instructions | None:
    """Return the name, size and digest of the instructions in `workdir`, if any. This blocks."""
    return _load_instructions(workdir)[0]


def read_instructions(workdir: Workdir, request: ReadFile) -> ReadResult:
    """Return the instructions verbatim, if they still have `request.instruction_sha256`."""
    description, text = _load_instructions(workdir)
    if not description or (description.path, description.sha256) != (
        request.path,
        request.instruction_sha256,
    ):
        raise Failure("INVALID_PATH", "The instructions have changed; fetch the status again")
    return ReadResult(
        workspace_id=request.workspace_id,
        path=request.path,
        content=text,
        start_line=1,
        end_line=text.count("\n") + 1,
        truncated=description.truncated,
    )


def _load_instructions(workdir: Workdir) -> tuple[Instructions | None, str]:
    """Return the description and the text, or `(None, "")` if there is no usable file."""
    name: Literal["AGENTS.md", "CLAUDE.md"] = "AGENTS.md"
    try:
        with Directory.open_root(workdir.root) as directory:
            name = name if directory.get_mode(name) else "CLAUDE.md"
            if not directory.get_mode(name):
                return None, ""
        with open_for_reading(workdir, resolve_path(workdir, name)) as file:
            prefix = file.read(MAX_INSTRUCTION_BYTES + 1)
        truncated = len(prefix) > MAX_INSTRUCTION_BYTES
        decoder = codecs.getincrementaldecoder("utf-8")()
        text = decoder.decode(prefix[:MAX_INSTRUCTION_BYTES], final=not truncated)
    except UnicodeDecodeError:
        cause = "it is not UTF-8, and may be UTF-16 or cp1252; save it as UTF-8"
    except (OSError, Failure) as error:
        cause = str(error)
    else:
        if "\0" not in text:
            content = text.encode()
            digest = hashlib.sha256(content).hexdigest()
            return Instructions(name, len(content), digest, truncated), text
        cause = "it has NUL characters, and may be UTF-16; save it as UTF-8"
    _log_unusable_file(workdir.key.workspace, name, cause)
    return None, ""


@lru_cache(maxsize=256)  # the file is read again at every heartbeat
def _log_unusable_file(workspace_id: str, name: str, cause: str) -> None:
    logs.log_event(
        "instructions_skipped", logging.WARNING, workspace=workspace_id, file=name, cause=cause
    )
