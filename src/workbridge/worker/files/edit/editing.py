"""`edit_file` and `preview_edit`. Both apply the edits in memory; only the first writes."""

import codecs
import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from io import FileIO
from itertools import chain

from msgspec import UNSET

from workbridge.protocol.errors import Failure
from workbridge.protocol.results import EditMatch, EditResult, PreviewResult, Strategy
from workbridge.protocol.tools import MAX_FILE_BYTES, Edit, EditFile, EditRequest, PreviewEdit
from workbridge.worker.files.atomic_write import AtomicWriter, DeferredSteps
from workbridge.worker.files.edit import hints
from workbridge.worker.files.edit.conflict import ConflictReport
from workbridge.worker.files.edit.document import EditDocument
from workbridge.worker.files.edit.indentation import AmbiguousWhitespaceError
from workbridge.worker.files.edit.matching import TextMatch, TooManyCandidatesError, find_matches
from workbridge.worker.files.encoding import decode_editable
from workbridge.worker.files.safe_open import open_for_reading
from workbridge.worker.files.staging import StagingDirectory
from workbridge.worker.files.text import MAX_PAYLOAD_BYTES, get_json_size
from workbridge.worker.files.time_budget import TimeBudget
from workbridge.worker.workdir import Workdir

# Between the edits of a batch, the text may exceed the file limit by the size of their new texts.
_MAX_INTERMEDIATE_LENGTH = 2 * MAX_FILE_BYTES


class _EditMismatchError(Exception):
    """One edit does not apply. `build_hint` is lazy because it is slow and not always needed."""

    def __init__(self, build_hint: Callable[[], hints.ConflictHint]) -> None:
        self.build_hint = build_hint


def preview_edit(workdir: Workdir, request: PreviewEdit, budget: TimeBudget) -> PreviewResult:
    with open_for_reading(workdir, request.path) as file:
        source = _read_source(file, "READ_LIMIT_EXCEEDED")
    edited_source, matches = _apply_edits(source, request, budget)
    has_bom = source.startswith(codecs.BOM_UTF8)
    content = edited_source.decode("utf-8-sig" if has_bom else "utf-8")
    if get_json_size(content) > MAX_PAYLOAD_BYTES:
        raise Failure("READ_LIMIT_EXCEEDED", "The preview is over the limit of 4 MiB as JSON")
    return PreviewResult(
        workspace_id=request.workspace_id,
        path=request.path,
        replacements=len(request.get_edits()),
        bytes_written=len(edited_source),
        matches=matches,
        content=content,
        has_utf8_bom=has_bom,
        base_sha256=hashlib.sha256(source).hexdigest(),
    )


def edit_file(
    workdir: Workdir,
    request: EditFile,
    staging: StagingDirectory,
    budget: TimeBudget,
    deferred: DeferredSteps,
) -> EditResult:
    with AtomicWriter(workdir, request.path, staging) as writer:
        with writer.open_original() as file:
            source = _read_source(file, "WRITE_LIMIT_EXCEEDED")
        expected_digest = request.expected_base_sha256
        if expected_digest and expected_digest != hashlib.sha256(source).hexdigest():
            raise Failure(
                "EDIT_CONFLICT", "Workspace file changed since the preview; read it again"
            )
        edited_source, matches = _apply_edits(source, request, budget)
        writer.write(edited_source)
        writer.commit(overwrite=True, expected_content=source, deferred=deferred)
    return EditResult(
        workspace_id=request.workspace_id,
        path=request.path,
        replacements=len(request.get_edits()),
        bytes_written=len(edited_source),
        matches=matches,
    )


def _read_source(file: FileIO, limit_code: str) -> bytes:
    """Return the content of `file`, or raise the error `limit_code` if it is too large to edit."""
    source = file.read(MAX_FILE_BYTES + 1)
    if len(source) > MAX_FILE_BYTES:
        raise Failure(limit_code, "The file is over the limit of 1 MiB for edits; use a command")
    return source


def _build_size_error() -> Failure:
    return Failure("WRITE_LIMIT_EXCEEDED", "The edited file would be over the limit of 1 MiB")


def _apply_edits(
    source: bytes, request: EditRequest, budget: TimeBudget
) -> tuple[bytes, list[EditMatch] | None]:
    """Return the edited content and the result's `matches`. Raise `EDIT_CONFLICT` if any fails."""
    bom = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
    document = EditDocument(decode_editable(source), budget)
    edits = request.get_edits()
    conflicts = ConflictReport(len(edits))
    matches: list[EditMatch] = []
    for edit_number, edit in enumerate(edits, 1):
        try:
            text, match = _apply_edit(document, edit, tolerant=request.matching == "tolerant")
        except _EditMismatchError as error:
            conflicts.add_conflict(edit_number, error.build_hint, after_changes=bool(matches))
        else:
            document = EditDocument(text, budget)
            matches.append(match)
    conflicts.raise_if_any()
    if len(edited_source := bom + document.text.encode()) > MAX_FILE_BYTES:
        raise _build_size_error()
    # LibreChat accepts `matches` only if the request has one of these keys.
    should_report_matches = request.matching is not UNSET or any(
        edit.replace_all is not UNSET for edit in edits
    )
    return edited_source, matches if should_report_matches else None


def _apply_edit(document: EditDocument, edit: Edit, *, tolerant: bool) -> tuple[str, EditMatch]:
    """Return the edited text and how `edit` matched, or raise `_EditMismatchError`."""
    try:
        search_result = find_matches(document, edit.old_text, edit.new_text, tolerant=tolerant)
        if not search_result:
            raise _EditMismatchError(partial(hints.describe_not_found, document, edit.old_text))
        strategy, first_match, other_matches = search_result
        if not edit.replace_all and (second_match := next(other_matches, None)):
            matches = chain([first_match, second_match], other_matches)
            raise _EditMismatchError(partial(hints.describe_ambiguity, document, strategy, matches))
        matches = chain([first_match], other_matches)
        text, occurrences = _replace_matches(document, edit, strategy, matches)
    except TooManyCandidatesError:
        raise _EditMismatchError(lambda: hints.TOO_MANY_CANDIDATES) from None
    return text, EditMatch(strategy, occurrences)


def _replace_matches(
    document: EditDocument, edit: Edit, strategy: Strategy, matches: Iterable[TextMatch]
) -> tuple[str, int]:
    """Replace the `matches` that overlap no earlier one. Return the text and their count."""
    text = document.text
    segments: list[str] = []
    offset = length = 0
    for match in matches:
        if match.start >= offset:
            replacement = _build_replacement(document, edit, strategy, match)
            segments.append(text[offset : match.start] + replacement)
            offset = match.end
            if (length := length + len(segments[-1])) > _MAX_INTERMEDIATE_LENGTH:
                raise _build_size_error()
    if length + len(text) - offset > _MAX_INTERMEDIATE_LENGTH:
        raise _build_size_error()
    return "".join(segments) + text[offset:], len(segments)


def _build_replacement(
    document: EditDocument, edit: Edit, strategy: Strategy, match: TextMatch
) -> str:
    document.budget.check_deadline()
    try:
        return match.build_replacement()
    except AmbiguousWhitespaceError:
        # LibreChat's grammar has only tolerant strategies in this hint.
        strategy = "indentation-flexible" if strategy == "exact" else strategy
        rejected_match = strategy, document.get_line_index(match.start)
        build_hint = partial(hints.describe_not_found, document, edit.old_text, rejected_match)
        raise _EditMismatchError(build_hint) from None
