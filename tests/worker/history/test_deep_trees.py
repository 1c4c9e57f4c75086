"""The cost of recording a tree does not grow with the square of its depth."""

import sys

from workbridge.worker.history.checkout.ignore import IgnoreRules, RuleContext
from workbridge.worker.history.checkout.states import Kind, State


def count_calls_to_classify(depth):
    context = RuleContext(lambda _: b"build\n", b"", frozenset(), b"/root", b".git", b".git")
    rules = IgnoreRules(context, {b"d/.gitignore": State(Kind.FILE, 0o644, 6, b"digest")})
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        results = [rules.is_ignored(b"d/" * count + b"d") for count in range(depth)]
    finally:
        sys.setprofile(None)
    assert not any(results)
    assert rules.is_ignored(b"d/" * depth + b"build")
    return len(events)


def test_ignore_rules_take_a_constant_number_of_calls_for_each_directory():
    assert count_calls_to_classify(200) < 2.2 * count_calls_to_classify(100)
