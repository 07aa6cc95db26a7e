import type { RateLimitResult, Source } from "./types";

const ignore = (): void => undefined;

/**
 * What is needed to answer an operation, and later to refund it or stack another limiter on its request.
 *
 * A class, since V8 may take to making an object literal in the old generation, where a dead one keeps its promise and
 * result alive. That costs about a third of the throughput.
 */
export class Stub {
  receipt: number[] | undefined = undefined;
  trail: number[] | undefined = undefined;
  resolve: (value: unknown) => void = ignore;
  reject: (error: unknown) => void = ignore;

  constructor(
    readonly issuer: unknown,
    readonly id: unknown,
    readonly address: unknown,
  ) {}
}

export class Result implements RateLimitResult {
  // Private, so that a result logs, serialises and compares as its public fields alone.
  readonly #stub: Stub;

  constructor(
    readonly allowed: boolean,
    readonly limit: number,
    readonly remaining: number,
    readonly resetAt: number,
    readonly retryAfter: number | undefined,
    readonly retryAfterMs: number | undefined,
    readonly delayMs: number,
    readonly source: Source,
    readonly tier: string,
    stub: Stub,
  ) {
    this.#stub = stub;
  }

  static stubOf(value: unknown): Stub | undefined {
    return typeof value === "object" && value !== null && #stub in value ? value.#stub : undefined;
  }
}

/** What the core wants done with an HTTP request. */
export interface Admission {
  /** The status to refuse it with, or 0. */
  readonly status: number;
  readonly delayMs: number;
  readonly headers: readonly (readonly [name: string, value: string])[];
  readonly body: string;
  /** Absent if no decision could be made. */
  readonly result: Result | undefined;
}
