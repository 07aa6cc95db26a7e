// One contender that is called directly; see benches/contest.mjs for the protocol.

import { createInterface } from "node:readline";
import { RateLimiterRedis } from "rate-limiter-flexible";
import { createLimiter } from "rediswall";
import { makeClient } from "../../tests/support/clients.mjs";
import { ourOptions, redisStore } from "./setup.mjs";

const spec = JSON.parse(process.argv[2]);
const redis = await makeClient(spec.client, { ...spec.target, enableAutoPipelining: spec.autoPipelining });
const DONE = { allowed: true };
let limiter;

/** A check, followed by something that undoes it. */
const undone = (check, undo) => (id) => check(id).then((result) => undo(id, result).then(() => result));

const LIBRARIES = {
  "rate-limit-redis"() {
    const store = redisStore(spec, redis);
    store.init({ windowMs: spec.windowMs });
    const check = (id) => store.increment(id);
    const operations = {
      peek: (id) => store.get(id),
      reset: undone(check, (id) => store.resetKey(id)),
      refund: undone(check, (id) => store.decrement(id)),
    };
    return [operations[spec.op] ?? check, (result) => !(result.totalHits > spec.limit)];
  },

  "rate-limiter-flexible"() {
    // Its own flood cache, which it has to be asked for.
    const floods = spec.limit < 1000 && { inMemoryBlockOnConsumed: spec.limit + 1 };
    const options = { storeClient: redis, keyPrefix: spec.name, points: spec.limit, duration: spec.windowMs / 1000 };
    const peer = new RateLimiterRedis({ ...options, ...(spec.blocksInMemory && floods) });
    const check = (id) => peer.consume(id);
    const operations = {
      peek: (id) => peer.get(id),
      charge: (id) => peer.penalty(id),
      block: (id) => peer.block(id, 60),
      reset: undone(check, (id) => peer.delete(id)),
      refund: undone(check, (id) => peer.reward(id)),
    };
    return [operations[spec.op] ?? check, () => true];
  },

  rediswall() {
    const options = ourOptions(spec, redis);
    limiter = createLimiter(options);
    const check = (id) => limiter.check(id);
    let turn = 0;
    const operations = {
      cost: (id) => limiter.check(id, { cost: 1 + (turn++ % 997) }),
      tier: (id) => limiter.check(id, { tier: options.tiers.t }),
      peek: (id) => limiter.peek(id),
      charge: (id) => limiter.charge(id),
      wait: (id) => limiter.wait(id),
      block: (id) => limiter.block(id, 60_000).then(() => DONE),
      reset: undone(check, (id) => limiter.reset(id)),
      refund: undone(check, (_, result) => limiter.refund(result)),
    };
    return [operations[spec.op] ?? check, (result) => result.allowed];
  },
};

const address = (n) => Buffer.from(`${spec.idPrefix}.${n >> 16}.${(n >> 8) & 255}.${n & 255}`).toString();
// Skewed traffic: an identifier's share falls with its rank, as 1/rank.
const skewed = (n) => Math.floor(spec.ids ** ((n * 0.618033988749895) % 1));
const ids = Array.from({ length: spec.ids }, (_, n) => address(spec.skewed ? skewed(n) : n));
const [check, isAllowed] = LIBRARIES[spec.library]();
let next = 0;

for await (const line of createInterface(process.stdin)) {
  const start = performance.now();
  const end = start + Number(line);
  let [ops, admitted] = [0, 0];
  const work = async () => {
    for (let turn = 0; turn % 8 !== 0 || performance.now() < end; turn++, ops++) {
      try {
        if (isAllowed(await check(ids[next++ % ids.length]))) admitted++;
      } catch (denial) {
        if (denial instanceof Error) throw denial;
      }
    }
  };
  await Promise.all(Array.from({ length: spec.inFlight }, work));
  const seconds = (performance.now() - start) / 1000;
  const stats = limiter?.stats();
  const fallback = stats?.decisions.some((row) => row.source === "fallback");
  console.log(JSON.stringify({ ops, admitted, seconds, fallback, calls: stats?.redis.calls }));
}
process.exit();
