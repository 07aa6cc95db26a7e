"""The exceptions."""


class RedisWallError(Exception):
    """Every error that rediswall raises, or passes to `on_error`."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code
        """A stable name for the cause, the same in every language."""


class ConfigError(RedisWallError, ValueError):
    """An option is invalid."""


class InputError(RedisWallError, ValueError):
    """An identifier, tier or cost is invalid. No counter changed."""


class UnavailableError(RedisWallError):
    """Redis cannot answer and `fail_open` is false, or too many operations are waiting for it."""

    retry_after_ms = 0
    """When to try again."""


class NeverFitsError(RedisWallError):
    """`wait` was given a cost that its tier can never admit."""


class ClosedError(RedisWallError):
    """The limiter has been closed."""


_CLASSES = {
    "INVALID_CONFIG": ConfigError,
    "INVALID_INPUT": InputError,
    "NEVER_FITS": NeverFitsError,
    "CLOSED": ClosedError,
}


def from_core(code: str, message: str, retry_after_ms: int | None) -> RedisWallError:
    if retry_after_ms is None:
        return _CLASSES.get(code, RedisWallError)(message, code)
    error = UnavailableError(message, code)
    error.retry_after_ms = retry_after_ms
    return error
