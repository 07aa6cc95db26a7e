import type { RateLimitResult, Source } from "./types";

/** What is needed to answer an operation, and later to refund it or stack another limiter on its request. */
export interface Stub {
  readonly issuer: unknown;
  readonly id: unknown;
  readonly address: unknown;
  receipt: number[] | undefined;
  trail: number[] | undefined;
  resolve: (value: unknown) => void;
  reject: (error: unknown) => void;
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
