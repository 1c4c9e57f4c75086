"""The steady clock across reboots."""

import json
import time

import pytest
from msgspec.structs import replace

from workbridge import clock

DAY = 86400


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBRIDGE_STATE_DIR", str(tmp_path))
    monkeypatch.setattr(clock, "_state", replace(clock._state))
    return tmp_path / "clock.json"


@pytest.mark.parametrize(("downtime", "expected"), [(2 * DAY, 2 * DAY), (-2 * DAY, 0)])
def test_a_reboot_adds_only_its_downtime(path, monkeypatch, downtime, expected):
    start_time, get_wall_time = clock.get_time(), time.time
    monkeypatch.setattr(time, "time", lambda: get_wall_time() + 30 * DAY)
    clock.save_state_if_changed(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_id": "previous"}))
    monkeypatch.setattr(time, "time", lambda: get_wall_time() + 30 * DAY + downtime)
    clock.load_state(path)
    assert clock.get_time() - start_time == pytest.approx(expected, abs=100)
    assert clock.convert_to_wall_time(clock.get_time()) == pytest.approx(time.time(), abs=100)
