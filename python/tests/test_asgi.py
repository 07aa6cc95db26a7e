"""What is particular to ASGI. The cases that every framework shares are in tests/http.test.mjs."""

import asyncio
import contextlib
import socket
import threading
from typing import Annotated

import httpx
import pytest
import uvicorn
from conftest import options
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.security import APIKeyHeader
from rediswall import ConfigError, RateLimitResult, Tier
from rediswall.asgi import RedisWall, RedisWallMiddleware
from rediswall.fastapi import RateLimit, install
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


@contextlib.contextmanager
def serving(app):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="on"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False
        ) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def remaining(response):
    return response.headers.get("x-ratelimit-remaining")


def test_middleware_covers_routers_and_mounts_and_passes_lifespan_through(server):
    @contextlib.asynccontextmanager
    async def lifespan(_):
        yield {"started": True}

    def endpoint(request: Request):
        return [request.state.started, request.state.rate_limit.remaining]

    app, router, mounted = FastAPI(lifespan=lifespan), APIRouter(), FastAPI()
    router.get("/routed")(endpoint)
    mounted.get("/inner")(endpoint)
    app.include_router(router)
    app.mount("/mounted", mounted)
    app.add_middleware(RedisWallMiddleware, **options(3, server.url))
    with serving(app) as client:
        assert [client.get(path).json() for path in ("/routed", "/mounted/inner")] == [[True, 2], [True, 1]]
        assert [client.get("/missing").status_code for _ in range(2)] == [404, 429]


def test_an_unhandled_exception_is_a_500_to_refund_if():
    app = FastAPI()
    app.get("/")(lambda: 1 / 0)
    app.add_middleware(RedisWallMiddleware, **options(1, refund_if=lambda _, it: it.status >= 500))
    with serving(app) as client:
        assert [client.get("/", headers={"connection": "close"}).status_code for _ in range(3)] == [500] * 3


def test_a_refund_if_that_awaits_survives_the_end_of_a_stream():
    async def refund_if(_, response):
        await asyncio.sleep(0.01)
        return response.status >= 500

    app = FastAPI()
    app.get("/")(lambda: StreamingResponse(iter([b"x"]), 503))
    wall = RedisWallMiddleware(app, **options(1, refund_if=refund_if))
    finished = threading.Semaphore(0)

    async def outer(scope, receive, send):
        await wall(scope, receive, send)
        finished.release()

    with serving(outer) as client:
        for _ in range(3):
            assert client.get("/").status_code == 503
            assert finished.acquire(timeout=10)


def test_responses_stream_without_buffering():
    app, first_was_read = FastAPI(), threading.Event()

    async def chunks():
        yield b"first"
        yield b"second" if await asyncio.to_thread(first_was_read.wait, 10) else b"buffered"

    app.get("/")(lambda: StreamingResponse(chunks()))
    with serving(RedisWallMiddleware(app, **options(3))) as client, client.stream("GET", "/") as response:
        received = response.iter_raw()
        assert (next(received), remaining(response)) == (b"first", "2")
        first_was_read.set()
        assert next(received) == b"second"


@pytest.mark.parametrize("size", [0, 10, 3_000_000])
def test_a_held_request_keeps_its_whole_body(size):
    app = FastAPI()

    @app.post("/")
    async def measure(request: Request):
        return len(await request.body())

    paced = options(0, strategy="leaky-bucket", tiers={"free": Tier(limit=5, window_ms=500)})
    with serving(RedisWallMiddleware(app, **paced)) as client:
        assert [client.post("/", content=b"x" * size).json() for _ in range(3)] == [size] * 3


@pytest.mark.parametrize("as_dependency", [False, True])
def test_websocket_handshakes_are_limited(as_dependency):
    app = FastAPI()
    if as_dependency:
        install(app)
    else:
        app.add_middleware(RedisWallMiddleware, **options(1))

    @app.websocket("/", dependencies=[Depends(RateLimit(**options(1)))] if as_dependency else [])
    async def echo(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(await websocket.receive_text())

    with serving(app) as client:
        url = f"ws://127.0.0.1:{client.base_url.port}/"
        with connect(url, proxy=None) as websocket:
            websocket.send("hello")
            assert (websocket.recv(), remaining(websocket.response)) == ("hello", "0")
        with pytest.raises(InvalidStatus) as refused, connect(url, proxy=None):
            pass
        assert (refused.value.response.status_code, refused.value.response.headers["retry-after"]) == (
            429,
            "600",
        )


def test_a_dependency_limits_its_own_routes_and_documents_them():
    app, router = FastAPI(), APIRouter(dependencies=[Depends(RateLimit(**options(9)))])
    install(app)
    login = RateLimit(**options(2))

    @app.post("/login", dependencies=[Depends(APIKeyHeader(name="key", auto_error=False))])
    def log_in(result: Annotated[RateLimitResult, Depends(login)]):
        raise HTTPException(401, result.remaining)

    router.get("/search")(lambda: "found")
    app.get("/free")(lambda: "free")
    app.include_router(router)
    with serving(app) as client:
        logins = [client.post("/login") for _ in range(3)]
        assert [(it.status_code, remaining(it)) for it in logins] == [(401, "1"), (401, "0"), (429, "0")]
        assert logins[0].json() == {"detail": 1}
        assert [remaining(client.get(path)) for path in ("/search", "/free")] == ["8", None]
        schema = client.get("/openapi.json")
    operations = [
        next(iter(schema.json()["paths"][path].values())) for path in ("/login", "/search", "/free")
    ]
    assert ["429" in it["responses"] for it in operations] == [True, True, False]
    assert [it.get("security") for it in operations] == [[{"APIKeyHeader": []}], None, None]
    assert "rediswall" not in schema.text


def test_a_dependency_without_install_says_so():
    app = FastAPI(exception_handlers={ConfigError: lambda _, error: StreamingResponse([str(error)], 500)})
    app.get("/", dependencies=[Depends(RateLimit(**options(1)))])(lambda: "reached")
    with serving(app) as client:
        assert "install(app)" in client.get("/").text


def test_a_wall_gives_access_to_its_limiter():
    app, wall = FastAPI(), RedisWall(**options(5))
    app.add_middleware(RedisWallMiddleware, wall=wall)
    asyncio.run(wall.limiter.block("127.0.0.1", 60_000))
    with serving(app) as client:
        assert client.get("/").status_code == 429
    with pytest.raises(ConfigError):
        RedisWallMiddleware(app, wall=wall, shadow=True)
