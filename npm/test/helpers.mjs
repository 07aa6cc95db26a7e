import { once } from "node:events";
import { makeClient } from "../../tests/support/clients.mjs";
import { startRedis } from "../../tests/support/servers.mjs";

export const minute = (limit, more) => ({ limit, windowMs: 60_000, ...more });

export function config(tier, more) {
  return {
    redis: "memory://",
    strategy: "sliding-window",
    tiers: { free: tier },
    defaultTier: "free",
    timeoutMs: 5000,
    ...more,
  };
}

/** A server of the test's own, and a client for it with default settings. */
export async function connect(t, kind = "ioredis") {
  const server = await startRedis(t);
  const redis = await makeClient(kind, server.target);
  t.after(() => (redis?.destroy ? redis.destroy() : redis?.disconnect()));
  return { server, redis: redis ?? server.url };
}

/** Serves an Express app, and returns a `fetch` for its paths. */
export async function serve(t, app) {
  const server = app.set("env", "test").listen(0, "127.0.0.1");
  await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  return (path = "/", headers = {}, more = {}) =>
    fetch(`http://127.0.0.1:${server.address().port}${path}`, { headers, ...more });
}

export const times = (count, action) => Promise.all(Array.from({ length: count }, (_, n) => action(n)));
export const allowed = (results) => results.filter((result) => result.allowed ?? result.ok).length;
