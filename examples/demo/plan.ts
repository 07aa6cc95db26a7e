import type { StrategyName } from "rediswall";

export const STRATEGIES: StrategyName[] = [
  "sliding-window",
  "fixed-window",
  "token-bucket",
  "leaky-bucket",
  "sliding-window-counter",
];

/** Small enough to run into by hand. */
export const TIERS = {
  free: { limit: 8, windowMs: 4000 },
  pro: { limit: 80, windowMs: 4000 },
  enterprise: { limit: 800, windowMs: 4000 },
};
