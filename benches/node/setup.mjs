// How the Node contenders are configured.

import { RedisStore } from "rate-limit-redis";

export function ourOptions({ url, name, strategy, op, limit, windowMs, withoutRedis }, redis) {
  const tier = (span) => ({ limit, windowMs: span, maxDelayMs: 400 * 86_400_000 });
  const tiers = { t: op === "limits" ? { limits: [tier(windowMs), tier(windowMs * 2)] } : tier(windowMs) };
  return { redis: redis ?? url, name, strategy, tiers, defaultTier: "t", ...(withoutRedis && { onError() {} }) };
}

export function redisStore({ name }, redis) {
  // By method name, since ioredis does not auto-pipeline `call`.
  return new RedisStore({
    prefix: `${name}:`,
    sendCommand: (command, ...args) => redis[command.toLowerCase()](...args),
  });
}
