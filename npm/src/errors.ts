/** Every error that rediswall raises or reports. */
export class RedisWallError extends Error {
  override readonly name: string = "RedisWallError";

  /**
   * @param code `INVALID_CONFIG`, `INVALID_INPUT`, `UNAVAILABLE`, `OVERLOADED`, `NEVER_FITS`, `CLOSED`,
   *   or for `onError` a cause such as `TIMEOUT`.
   */
  constructor(
    readonly code: string,
    message: string,
    options?: { cause?: unknown },
  ) {
    super(message, options);
  }
}

/** Redis cannot answer and `failOpen` is false, or too many operations are waiting for it. */
export class RedisWallUnavailableError extends RedisWallError {
  override readonly name: string = "RedisWallUnavailableError";

  constructor(
    code: string,
    message: string,
    /** When to try again. */
    readonly retryAfterMs: number,
  ) {
    super(code, message);
  }
}
