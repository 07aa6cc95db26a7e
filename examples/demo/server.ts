// An example API with a route for each strategy, its Swagger UI, and a page that draws their decisions.

import { join } from "node:path";
import express from "express";
import { createRedisWall, prometheus } from "rediswall";
import swaggerPath from "swagger-ui-dist/absolute-path";
import { openApi } from "./openapi";
import { STRATEGIES, TIERS } from "./plan";

export function startDemo(): void {
  const redis = process.env.REDIS_URL ?? "memory://";
  const port = Number(process.env.PORT ?? 3000);
  const shared = {
    redis,
    tiers: TIERS,
    defaultTier: "free",
    circuitBreaker: { cooldownMs: 3000 },
    // A real API would take the tier from the signed-in user, never from the client's word.
    tierFn: (req: express.Request) => req.get("X-Tier"),
  };
  const walls = STRATEGIES.map((strategy) => ({
    strategy,
    wall: createRedisWall({ ...shared, strategy, name: `demo-${strategy}` }),
  }));
  const strict = createRedisWall({ ...shared, strategy: "sliding-window", name: "demo-fail-closed", failOpen: false });
  const answer: express.RequestHandler = (req, res) => res.json(req.rateLimit);

  const app = express();
  for (const { strategy, wall } of walls) app.get(`/api/${strategy}`, wall, answer);
  app.get("/api/fail-closed", strict, answer);
  app.get("/metrics", (_req, res) => res.type("text/plain").send(prometheus(...walls.map(({ wall }) => wall.limiter))));

  // The page asks every strategy at once, and draws a leaky bucket's delay rather than sitting it out.
  app.post("/playground/:run", async (req, res) => {
    const results = await Promise.all(walls.map(({ wall }) => wall.limiter.check(`run ${req.params.run}`)));
    res.json({ at: Date.now(), results });
  });
  app.get("/playground", (_req, res) => {
    const lanes = walls.map(({ strategy, wall }) => ({ strategy, circuit: wall.limiter.stats().circuit.state }));
    res.json({ now: Date.now(), tier: TIERS.free, usesRedis: redis !== "memory://", lanes });
  });

  app.get("/openapi.json", (_req, res) => res.json(openApi));
  app.use("/swagger-ui", express.static(swaggerPath()));
  app.use(express.static(join(__dirname, "public"), { extensions: ["html"] }));
  app.use(((error: Error & { code?: string }, _req, res, next) =>
    error.code === "INVALID_INPUT"
      ? res.status(400).json({ error: error.message })
      : next(error)) as express.ErrorRequestHandler);

  app.listen(port, "127.0.0.1", (error) => {
    if (error) throw error;
    console.log(`Playground  http://localhost:${port}\nSwagger UI  http://localhost:${port}/api-docs`);
  });
}
