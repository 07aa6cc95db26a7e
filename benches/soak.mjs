// Bounds on memory and pauses, in this process and in Redis.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { createLimiter } from "rediswall";
import { makeClient } from "../tests/support/clients.mjs";
import { absentRedis, startRedis } from "../tests/support/servers.mjs";
import { DAY, hundred, STRATEGIES } from "../tests/support/worker.mjs";
import { median, RUST, scoped } from "./contest.mjs";

const CAP_MB = 512;
const megabytes = (bytes) => (bytes / 1e6).toFixed(0);

function capped(spec) {
  const script = `ulimit -d ${CAP_MB * 1024} && exec "$@"`;
  return JSON.parse(execFileSync("sh", ["-c", script, "sh", RUST, JSON.stringify({ name: "soaksoak", ...spec })]));
}

async function* measure(scope) {
  const { url } = await absentRedis(scope);
  for (const strategy of STRATEGIES) {
    const { resident, keys, longestMs, escapes } = capped({
      op: "spray",
      url,
      strategy,
      ids: 1e7,
      limit: 100,
      windowMs: 400 * DAY,
    });
    assert.equal(escapes, 0, "the exhausted client stayed limited");
    const growth = [1, 4, 9].map((tenth) => megabytes(resident[tenth])).join(", ");
    yield [
      `10 million identifiers in an outage, ${strategy}`,
      `${growth} MB after 2, 5 and 10 million; ${Math.round(resident[9] / keys)} B per key; longest check ${longestMs.toFixed(1)} ms`,
    ];
  }

  const server = await startRedis(scope, "user timeless on >pw ~* +@all -time");
  for (const limit of [100, 10_000, 100_000]) {
    const { bytes, expiryMs } = capped({
      op: "log",
      url: server.url.replace("//", "//timeless:pw@"),
      name: `log${limit}`.padEnd(8, "-"),
      limit,
      windowMs: DAY,
    });
    yield [
      `A log of ${limit.toLocaleString("en")} requests, 1 ms apart`,
      `${(bytes / limit).toFixed(1)} B each in Redis; ${expiryMs.toFixed(2)} ms round trip when they expire together`,
    ];
  }

  const redis = await makeClient("ioredis", server.target);
  scope.after(() => redis.disconnect());
  for (const strategy of STRATEGIES.slice(1)) {
    await createLimiter(hundred({ redis, strategy })).check("203.113.100.100");
    const [key] = await redis.keys("rw:*:[^s]{203.113.100.100}");
    yield [`A key for an IPv4 address, ${strategy}`, `${await redis.memory("USAGE", key)} B in Redis`];
    await redis.del(key);
  }

  const limiter = createLimiter(hundred({ redis, onError() {} }));
  const timed = async (action) => {
    const start = performance.now();
    return [await action(), performance.now() - start];
  };
  const huge = Buffer.alloc(1e6, "x").toString();
  const times = [];
  for (let n = 0; n < 21; n++) times.push((await timed(() => limiter.check(huge)))[1]);
  yield [
    "A 1 MB identifier",
    `${median(times).toFixed(1)} ms a check; its key is ${(await redis.keys("*{#*"))[0].length} bytes`,
  ];

  const [burst, burstMs] = await timed(() => Promise.all(Array.from({ length: 1e5 }, (_, n) => limiter.check(n))));
  assert.ok(burst.every((result) => result.source === "redis"));
  yield ["100,000 checks at once from Node", `all answered by Redis in ${burstMs.toFixed(0)} ms`];

  server.freeze();
  const [callsBefore, pending] = [limiter.stats().redis.calls, []];
  let mostWaiting = 0;
  for (const end = Date.now() + 5000; Date.now() < end; await sleep(5)) {
    for (let n = 0; n < 100; n++) pending.push(timed(() => limiter.check(n)).then(([, ms]) => ms));
    mostWaiting = Math.max(mostWaiting, limiter.stats().waiting);
  }
  const slowest = (await Promise.all(pending)).reduce((a, b) => Math.max(a, b));
  const calls = limiter.stats().redis.calls - callsBefore;
  yield [
    "A frozen Redis under 5 s of steady load from Node",
    `all ${pending.length.toLocaleString("en")} answered, the slowest in ${slowest.toFixed(0)} ms; at most ${mostWaiting.toLocaleString("en")} waiting; ${calls} calls sent`,
  ];
}

export function soak() {
  return scoped(async (scope) => {
    let text = "| Case | Result |\n| --- | --- |\n";
    for await (const [name, result] of measure(scope)) {
      process.stderr.write(".");
      text += `| ${name} | ${result} |\n`;
    }
    process.stderr.write("\n");
    return text;
  });
}
