"""A FastAPI dependency, for limits that differ by route."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.models import HTTPBase
from fastapi.security.base import SecurityBase
from starlette.requests import HTTPConnection

from ._errors import ConfigError
from ._native import RateLimitResult
from ._passage import ASGIApp, Receive, Scope, Send, enter
from .asgi import RedisWall

__all__ = ["RateLimit", "install"]

_MARKER = "rediswall"
_TOO_MANY = {
    "description": "Too Many Requests",
    "headers": {
        "Retry-After": {"description": "Seconds until a retry succeeds", "schema": {"type": "integer"}}
    },
    "content": {
        "application/json": {
            "schema": {
                "type": "object",
                "properties": {
                    "error": {"type": "string"},
                    "message": {"type": "string"},
                    "retryAfter": {"type": ["integer", "null"]},
                    "limit": {"type": "integer"},
                    "remaining": {"type": "integer"},
                    "resetAt": {"type": "string", "format": "date-time"},
                },
            }
        }
    },
}


class _Refused(Exception):
    def __init__(self, response: ASGIApp) -> None:
        self.response = response


class RateLimit(RedisWall, SecurityBase):
    """Use it as `Depends(limit)`, after `install(app)`. It takes the options of `RedisWallMiddleware`,
    and gives the result, or None for a request that was skipped."""

    # Of all dependencies, FastAPI lists only security schemes in the schema. That is how `install`
    # finds the limited routes, however they were nested; it then takes the marker out again.
    scheme_name = _MARKER
    model = HTTPBase(scheme=_MARKER)

    async def __call__(self, connection: HTTPConnection) -> RateLimitResult | None:
        scope = connection.scope
        if "rediswall.fastapi" not in scope:
            raise ConfigError("call rediswall.fastapi.install(app) before using RateLimit", "INVALID_CONFIG")
        if response := await self._admit(scope):
            raise _Refused(response)
        result: RateLimitResult | None = scope.get("state", {}).get("rate_limit")
        return result


class _Passages:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["rediswall.fastapi"] = True
        await enter(self.app, scope, receive, send)


async def _respond(_: HTTPConnection, refused: Exception) -> Any:
    assert isinstance(refused, _Refused)
    return refused.response


def _document(schema: dict[str, Any]) -> dict[str, Any]:
    components = schema.get("components", {})
    if components.get("securitySchemes", {}).pop(_MARKER, None) is None:
        return schema
    if not components["securitySchemes"]:
        del components["securitySchemes"]
    for path in schema["paths"].values():
        for operation in path.values():
            security = operation.get("security", [])
            if any([requirement.pop(_MARKER, None) is not None for requirement in security]):
                operation["responses"].setdefault("429", _TOO_MANY)
                security[:] = filter(None, security)
                if not security:
                    del operation["security"]
    return schema


def install(app: FastAPI) -> None:
    """Prepares an app, or a mounted one, for `RateLimit`.

    A dependency alone cannot add headers to a response that an endpoint builds itself, send a body of
    its own, or add a 429 to the OpenAPI schema.
    """
    app.add_middleware(_Passages)
    app.add_exception_handler(_Refused, _respond)
    generate = app.openapi
    app.openapi = lambda: _document(generate())  # type: ignore[method-assign]
