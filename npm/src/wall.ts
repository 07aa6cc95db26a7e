// What the middleware of every framework has in common.

import type { ServerResponse } from "node:http";
import { Driver } from "./driver";
import { RedisWallError } from "./errors";
import { NativeLimiter } from "./limiter";
import { type Admission, Result } from "./result";
import { sleep } from "./sleep";
import type { Limiter, MiddlewareConfig } from "./types";

/** How to read one framework's requests. */
export interface Framework<Request> {
  /** The client's address, as far as the framework vouches for it. */
  address(req: Request): string | undefined;
  forwardedFor(req: Request): unknown;
  /** Where the result is kept for handlers, and for the next limiter. */
  getResult(req: Request): unknown;
  setResult(req: Request, result: Result): void;
}

const SKIPPED: Admission = { status: 0, delayMs: 0, headers: [], body: "", result: undefined };

/** Frameworks take a falsy error, and Express the text "route", as leave to carry on. */
export function asError(thrown: unknown): Error {
  if (typeof thrown === "object" && thrown !== null) return thrown as Error;
  return new RedisWallError("CALLBACK", `a callback threw ${String(thrown)}`, { cause: thrown });
}

/** Holds a request for a leaky bucket. False if its client hangs up first. */
export async function hold(ms: number, res: ServerResponse | undefined): Promise<boolean> {
  if (res?.destroyed) return false;
  const hangUp = new AbortController();
  res?.once("close", () => hangUp.abort());
  return sleep(ms, hangUp.signal);
}

export class Wall<Request> {
  readonly limiter: Limiter;
  readonly #driver: Driver;
  readonly #config: MiddlewareConfig<Request>;
  readonly #framework: Framework<Request>;

  constructor(config: MiddlewareConfig<Request>, framework: Framework<Request>) {
    this.#driver = new Driver(config, true);
    this.limiter = new NativeLimiter(this.#driver);
    this.#config = { ...config };
    this.#framework = framework;
  }

  async admit(req: Request): Promise<Admission> {
    const { skip, identifierFn, tierFn, costFn, onLimitReached } = this.#config;
    const [driver, framework] = [this.#driver, this.#framework];
    // Read before anything is awaited, since a socket forgets its address once it has closed.
    const address = framework.address(req);
    let id, tier, cost;
    try {
      if (skip && (await skip(req))) return SKIPPED;
      id = identifierFn && (await identifierFn(req));
      tier = tierFn && (await tierFn(req));
      cost = costFn && (await costFn(req));
    } catch (thrown) {
      throw asError(thrown);
    }
    const trail = Result.stubOf(framework.getResult(req))?.trail;
    const ticket = driver.entries.admit(id, tier, cost, address, framework.forwardedFor(req), trail);
    const admission = await driver.answer<Admission>(ticket, id, address);
    const { result } = admission;
    if (result) {
      framework.setResult(req, result);
      if (onLimitReached && !result.allowed)
        void driver.reporter.shield("onLimitReached", () => onLimitReached(req, result));
    }
    return admission;
  }

  /** Refunds `result` if `judge` says so once `res` has been sent in full, or now if there is no `res`. */
  refundIf(result: Result | undefined, res: ServerResponse | undefined, judge: () => unknown): void {
    if (!result?.allowed) return;
    const settle = (): void =>
      void this.#driver.reporter.shield("refundIf", async () => (await judge()) && this.limiter.refund(result));
    if (res) res.once("finish", settle);
    else settle();
  }
}
