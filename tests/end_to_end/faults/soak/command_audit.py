"""Compares what the commands did with what their callers and the store report."""

from collections import Counter

from tests.end_to_end.faults.callers import get_outcome
from tests.harness.api import OPERATIONS

NEVER_ACCEPTED = "never accepted"
EXPIRED = "expired before the audit"


def check_call(call, run_count, documents, is_unknown_allowed):
    """Assert that `call` kept the promises, and return its stored outcome.

    Its command ran `run_count` times. `documents` are its stored operations, with their output.
    """
    assert run_count <= 1, f"{call} ran twice"
    assert len(documents) <= 1, f"{call} was accepted twice"
    document = documents[0] if documents else None
    if call.may_have_expired:
        stored_outcome = EXPIRED
    else:
        stored_outcome = get_outcome(document) if document else NEVER_ACCEPTED
        stored_id = document and document["operationId"]
        assert call.id in (None, stored_id), f"{call} is missing from the store"
    if stored_outcome == "completed":
        assert document["output"]["stdout"] == call.stdout, f"{call} lacks output"
    outcomes = {call.reported_outcome, stored_outcome}
    if outcomes & {"not_started", NEVER_ACCEPTED}:
        assert not run_count, f"{call} ran, and is stored as {stored_outcome}"
    if "completed" in outcomes:
        assert run_count, f"{call} did not run, and is stored as {stored_outcome}"
    is_unknown = stored_outcome == "unknown" or (call.reported_outcome == "unknown" and call.id)
    assert is_unknown_allowed or not is_unknown, f"{call} ended unknown: {document}"
    return stored_outcome


def list_operations(api):
    operations, query = [], {"limit": 500}
    while query.get("cursor", True):
        page = api.get(OPERATIONS, **query).expect_json()
        operations += page["operations"]
        query["cursor"] = page.get("nextCursor")
    return operations


class CommandAudit:
    """Audits calls in the workspaces `roots`, while no operation is queued or running."""

    def __init__(self, roots):
        self._roots = roots
        self._audited_tags = set()

    def _take_tags(self, file_name):
        """Return the tags in every workspace's `file_name`, and delete those files."""
        tags = []
        for path in (root / file_name for root in self._roots):
            if path.exists():
                tags += path.read_text().split()
                path.unlink()
        return tags

    def check_effects(self, calls):
        """Return how often each of `calls` ran. No earlier call may have run since its audit."""
        assert not (tags := self._take_tags("overlaps")), f"{tags} overlapped another command"
        run_counts = Counter(self._take_tags("runs"))
        late_tags = run_counts.keys() & self._audited_tags
        assert not late_tags, f"{late_tags} ran after their audit"
        self._audited_tags.update(call.tag for call in calls)
        return run_counts

    def check_calls(self, calls, api, operations, is_unknown_allowed):
        """Return the stored outcome of each of `calls`. `operations` lists all stored ones."""
        run_counts, documents = self.check_effects(calls), {call.tag: [] for call in calls}
        for operation in operations:
            tag = operation["summary"].removeprefix(": ").partition(" ")[0]
            if tag in documents:
                response = api.get(f"{OPERATIONS}/{operation['operationId']}", cursor=0)
                documents[tag] += [] if response.status == 404 else [response.expect_json()]
        return [
            check_call(call, run_counts[call.tag], documents[call.tag], is_unknown_allowed)
            for call in calls
        ]
