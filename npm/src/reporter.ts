// Tells the user's callbacks, or the console, what has happened.

import { RedisWallError } from "./errors";
import type { Notice } from "./native";
import type { CircuitBreakerState, LimiterConfig } from "./types";

export class Reporter {
  readonly #hooks: Pick<LimiterConfig, "onCircuitOpen" | "onCircuitClose" | "onError">;
  /** Each callback's last failure, so that one which fails on every request is reported once. */
  readonly #failures = new Map<string, string>();

  constructor({ onCircuitOpen, onCircuitClose, onError }: LimiterConfig) {
    this.#hooks = { onCircuitOpen, onCircuitClose, onError };
  }

  announce({ kind, message, detail }: Notice): void {
    if (kind === "problem") this.#report(new RedisWallError(detail, message));
    else if (kind === "warning") console.warn(`rediswall: ${message}`);
    else void this.shield(kind, () => this.#hooks[kind]?.(JSON.parse(detail) as CircuitBreakerState));
  }

  /** Runs a callback whose failure must change no response. */
  async shield(name: string, callback: () => unknown): Promise<void> {
    try {
      await callback();
    } catch (cause) {
      const message = `${name} failed: ${cause instanceof Error ? cause.message : typeof cause}`;
      if (this.#failures.get(name) === message) return;
      this.#failures.set(name, message);
      const error = new RedisWallError("CALLBACK", message, { cause });
      if (name === "onError") console.warn("rediswall:", error);
      else this.#report(error);
    }
  }

  #report(error: RedisWallError): void {
    const { onError } = this.#hooks;
    if (onError) void this.shield("onError", () => onError(error));
    else console.warn(`rediswall: ${error.message}`);
  }
}
