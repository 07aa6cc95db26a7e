import { setMaxListeners } from "node:events";
import type { Driver } from "./driver";
import { RedisWallError } from "./errors";
import { addon, type Asker, constants } from "./native";
import { Result } from "./result";
import { sleep } from "./sleep";
import type {
  CheckOptions,
  Identifier,
  Limiter,
  LimiterStats,
  RateLimitResult,
  TierOptions,
  WaitOptions,
} from "./types";

const NO_OPTIONS: WaitOptions = {};
const CHECK_OPTIONS = ["tier", "cost"];

/** Options stand in for keyword arguments, so a stray one is refused as it would be in Python or Rust. */
function keywords<T extends TierOptions>(options: T | undefined, names: string[]): T {
  if (options === undefined) return NO_OPTIONS as T;
  const stray =
    typeof options === "object" && options !== null
      ? Object.keys(options).find((key) => !names.includes(key))
      : options;
  if (stray === undefined) return options;
  const got = typeof stray === "string" ? JSON.stringify(stray.slice(0, 64)) : typeof stray;
  throw new RedisWallError("INVALID_INPUT", `the options must be an object with only ${names.join(", ")}; got ${got}`);
}

export class NativeLimiter implements Limiter {
  readonly #driver: Driver;
  readonly #check: Asker;
  readonly #peek: Asker;
  readonly #charge: Asker;
  readonly #closing = new AbortController();

  constructor(driver: Driver) {
    this.#driver = driver;
    this.#check = driver.entries.check;
    this.#peek = driver.entries.peek;
    this.#charge = driver.entries.charge;
    setMaxListeners(0, this.#closing.signal);
  }

  static prometheus(limiters: Limiter[]): string {
    if (!limiters.every((limiter) => limiter instanceof NativeLimiter)) {
      throw new RedisWallError("INVALID_INPUT", "prometheus takes limiters; a middleware has its own as .limiter");
    }
    return addon.prometheus(limiters.map((limiter) => limiter.#driver.core));
  }

  // Not async: that would cost every check a second promise and more turns of the microtask queue.
  #ask(ask: Asker, id: Identifier, options: CheckOptions | undefined): Promise<RateLimitResult> {
    if (options === undefined) return this.#driver.answer(ask(id), id);
    try {
      const { tier, cost } = keywords(options, CHECK_OPTIONS);
      return this.#driver.answer(ask(id, tier, cost), id);
    } catch (error) {
      return Promise.reject(error as Error);
    }
  }

  check(id: Identifier, options?: CheckOptions): Promise<RateLimitResult> {
    return this.#ask(this.#check, id, options);
  }

  peek(id: Identifier, options?: CheckOptions): Promise<RateLimitResult> {
    return this.#ask(this.#peek, id, options);
  }

  charge(id: Identifier, options?: CheckOptions): Promise<RateLimitResult> {
    return this.#ask(this.#charge, id, options);
  }

  async wait(id: Identifier, options?: WaitOptions): Promise<RateLimitResult> {
    const { tier, cost, signal } = keywords(options, [...CHECK_OPTIONS, "signal"]);
    if (signal != null && !(signal instanceof AbortSignal)) {
      throw new RedisWallError("INVALID_INPUT", `signal must be an AbortSignal; got ${typeof signal}`);
    }
    for (;;) {
      signal?.throwIfAborted();
      const result = await this.check(id, { tier, cost });
      const pause = result.allowed ? result.delayMs : result.retryAfterMs;
      if (pause === undefined) throw new RedisWallError(...constants.neverFits);
      if (!(await sleep(pause, signal, result.allowed ? undefined : this.#closing.signal))) {
        // If the refund fails, Redis is down, and that is reported by itself.
        await this.refund(result).catch(() => undefined);
      } else if (result.allowed) {
        return result;
      }
    }
  }

  async refund(result: RateLimitResult): Promise<void> {
    const driver = this.#driver;
    const stub = Result.stubOf(result);
    if (stub?.issuer !== driver) throw new RedisWallError(...constants.notAReceipt);
    const { id, address, receipt } = stub;
    if (!receipt) return;
    stub.receipt = undefined;
    await driver.answer(driver.core.refund(id, address, receipt));
  }

  async block(id: Identifier, durationMs: number): Promise<void> {
    await this.#driver.answer(this.#driver.core.block(id, durationMs));
  }

  async reset(id: Identifier, options?: TierOptions): Promise<void> {
    const { tier } = keywords(options, ["tier"]);
    await this.#driver.answer(this.#driver.core.reset(id, tier));
  }

  stats(): LimiterStats {
    return JSON.parse(this.#driver.core.stats()) as LimiterStats;
  }

  close(): Promise<void> {
    this.#closing.abort();
    return this.#driver.close();
  }
}
