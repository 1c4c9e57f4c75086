"""Concurrent requests share one run of `--github-token-command`."""

import asyncio

from workbridge.worker.github.token import TokenSource


async def test_concurrent_requests_share_a_failure_and_a_later_one_retries(tmp_path):
    source = TokenSource(f"echo >> {tmp_path}/runs; cat {tmp_path}/token")
    cancelled_task, *tasks = [asyncio.create_task(source.get_token()) for _ in range(11)]
    await asyncio.sleep(0)
    cancelled_task.cancel()
    for error in await asyncio.gather(*tasks, return_exceptions=True):
        assert "exited with status 1" in str(error)
    assert (tmp_path / "runs").read_text() == "\n"
    (tmp_path / "token").write_text("valid")
    assert await source.get_token() == "valid"
