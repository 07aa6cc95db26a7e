// One HTTP contender. It exits if anything is answered by the fallback.

import { makeClient } from "../../tests/support/clients.mjs";
import { ourOptions, redisStore } from "./setup.mjs";

const spec = JSON.parse(process.argv[2]);
const redis = await makeClient(spec.client, { ...spec.target, enableAutoPipelining: spec.autoPipelining });
const host = "127.0.0.1";

async function ours(path) {
  if (spec.library !== "rediswall") return [];
  return [(await import(path)).createRedisWall({ ...ourOptions(spec, redis), onError: () => process.exit(1) })];
}

function fourHeaders(_req, res, next) {
  res.setHeader("X-RateLimit-Limit", "1000000000");
  res.setHeader("X-RateLimit-Remaining", "999999999");
  res.setHeader("X-RateLimit-Reset", "1800000000");
  res.setHeader("X-RateLimit-Policy", "1000000000;w=3600");
  next();
}

const FRAMEWORKS = {
  async express() {
    const app = (await import("express")).default();
    if (spec.library === "headers") app.use(fourHeaders);
    if (spec.library === "express-rate-limit") {
      const { rateLimit } = await import("express-rate-limit");
      app.use(
        rateLimit({ limit: spec.limit, windowMs: spec.windowMs, store: redisStore(spec, redis), validate: false }),
      );
    }
    for (const wall of await ours("rediswall")) app.use(wall);
    app.get("/", (_req, res) => res.json({ ok: true })).listen(spec.port, host);
  },

  async fastify() {
    const app = (await import("fastify")).default();
    await app
      .get("/", { onRequest: await ours("rediswall/fastify") }, async () => ({ ok: true }))
      .listen({ port: spec.port, host });
  },

  async koa() {
    const app = new (await import("koa")).default();
    for (const wall of await ours("rediswall/koa")) app.use(wall);
    app.use((ctx) => (ctx.body = { ok: true })).listen(spec.port, host);
  },

  async hono() {
    const app = new (await import("hono")).Hono().get("/", ...(await ours("rediswall/hono")), (c) =>
      c.json({ ok: true }),
    );
    (await import("@hono/node-server")).serve({ fetch: app.fetch, port: spec.port, hostname: host });
  },
};

await FRAMEWORKS[spec.framework]();
