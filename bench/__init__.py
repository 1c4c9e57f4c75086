"""The benchmark that `scripts/bench` runs. Every timed response is also checked."""
