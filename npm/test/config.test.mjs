import assert from "node:assert/strict";
import { test } from "node:test";
import { createLimiter, createRedisWall, DEFAULT_TIERS, RedisWallError } from "rediswall";
import { config, minute } from "./helpers.mjs";

const INVALID = [
  [{ redis: undefined }, /^redis must be an ioredis or node-redis client, or a URL .*; got nothing$/],
  [{ redis: { host: "localhost", password: "hunter2" } }, /^redis must be an ioredis .*; got an object$/],
  [{ redis: Promise.resolve() }, /^redis must be .*; got a promise$/],
  [{ redis: "" }, /^redis must be a valid URL/],
  [{ strategy: "sliding" }, /^strategy must be one of "sliding-window", .*; got "sliding"$/],
  [{ failopen: false }, /^unknown option "failopen"; valid options are .*failOpen/],
  [{ failOpen: "false" }, /^failOpen must be true or false; got "false"$/],
  [{ defaultTier: "constructor" }, /^defaultTier must be one of "free"; got "constructor"$/],
  [{ tiers: {} }, /^tiers must be an object of 1 to 10000 named tiers; got 0$/],
  [{ tiers: [minute(1)] }, /^tiers must be .*; got a list$/],
  [{ tiers: { free: 100 } }, /^tiers.free must be an object; got 100$/],
  ...[-1, 1.5, NaN, Infinity].map((limit) => [
    { tiers: { free: minute(limit) } },
    RegExp(`^tiers.free.limit must be a whole number .*; got ${limit}$`),
  ]),
  [{ tiers: { free: minute("5") } }, /^tiers.free.limit .*; got "5"$/],
  [
    { tiers: { free: { limit: 1, windowMs: 0 } } },
    /^tiers.free.windowMs must be a whole number from 1 to 34560000000; got 0$/,
  ],
  [{ tiers: { free: { limits: [minute(1), minute(2)] } } }, /^tiers.free.limits\[1\].windowMs must be different/],
  [{ tiers: { free: { limit: 1, limits: [minute(1)] } } }, /^tiers.free.limit must be left out/],
  [
    { tiers: { free: { limits: [minute(1)] } }, strategy: "leaky-bucket" },
    /^tiers.free.limits must be left out with leaky-bucket/,
  ],
  [
    { tiers: { free: minute(1, { burst: 0 }) }, strategy: "token-bucket" },
    /^tiers.free.burst must be a whole number from 1 /,
  ],
  [
    { circuitBreaker: { threshold: 5 } },
    /^unknown option "threshold" in circuitBreaker; valid options are failureThreshold, cooldownMs$/,
  ],
  [{ circuitBreaker: { failureThreshold: 0 } }, /^circuitBreaker.failureThreshold must be/],
  [{ name: "" }, /^name must be text of 1 to 256 bytes/],
  [{ tierFn: "free" }, /^tierFn must be a function; got "free"$/],
  [{ onError: "redis://:hunter2@localhost" }, /^onError must be a function; got a URL$/],
  [{ headers: true }, /^headers must be "legacy", "draft-8", "both" or false; got true$/],
  [{ ipv6Subnet: 129 }, /^ipv6Subnet must be a whole number from 1 to 128; got 129$/],
];

test("bad configuration throws at construction, naming the field, its value and what is valid", () => {
  for (const [options, message] of INVALID) {
    assert.throws(() => createRedisWall(config(minute(1), options)), {
      name: "RedisWallError",
      code: "INVALID_CONFIG",
      message,
    });
  }
  assert.throws(() => createRedisWall(), RedisWallError);
});

test("a limiter refuses options that only middleware could use", () => {
  assert.throws(() => createLimiter(config(minute(1), { tierFn: () => "free" })), /unknown option "tierFn"/);
});

test("extra fields on a tier are ignored, however they behave", async () => {
  const tier = {
    ...minute(3),
    get price() {
      throw new Error("never read");
    },
  };
  tier.self = tier;
  assert.equal((await createLimiter(config(tier)).check("a", { tier })).remaining, 2);
});

test("DEFAULT_TIERS are as documented", () => {
  assert.deepEqual(DEFAULT_TIERS, { free: minute(100), pro: minute(1000), enterprise: minute(10_000) });
  assert.equal(DEFAULT_TIERS.pro.name, "pro");
});

test("the default name ignores the order of keys", () => {
  const name = (tiers) => createLimiter(config(undefined, { tiers })).stats().name;
  assert.equal(name({ free: minute(1), pro: minute(2) }), name({ pro: minute(2), free: minute(1) }));
});
