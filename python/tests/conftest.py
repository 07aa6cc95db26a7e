import os
import socket
import subprocess
import time

import pytest
from rediswall import Tier


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(port):
    deadline = time.monotonic() + 30
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def options(limit, redis="memory://", **more):
    tiers = {"free": Tier(limit=limit, window_ms=600_000)}
    defaults = {"strategy": "sliding-window", "tiers": tiers, "default_tier": "free", "timeout_ms": 5000}
    return {"redis": redis, **defaults, **more}


@pytest.fixture
def server(tmp_path):
    """A real Redis, whose `url` is an attribute of its process."""
    port = free_port()
    program = os.environ.get("REDIS_SERVER", "redis-server")
    command = [program, "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tmp_path) as process:
        process.url = f"redis://127.0.0.1:{port}"
        wait_for_port(port)
        yield process
        process.kill()
