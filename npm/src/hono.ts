import type { IncomingMessage, ServerResponse } from "node:http";
import type { Context, Next } from "hono";
import { constants } from "./native";
import type { Awaitable, Limiter, MiddlewareConfig, RateLimitResult } from "./types";
import { type Framework, hold, Wall } from "./wall";

export interface RedisWallConfig extends MiddlewareConfig<Context> {
  /** Which finished responses get their request's cost back. The response is `c.res`. */
  refundIf?: (c: Context) => Awaitable<boolean | undefined>;
  /** Answers a denial in place of the JSON 429. The headers are added to its response. */
  handler?: (c: Context, next: Next, result: RateLimitResult) => Awaitable<Response | void>;
}

export interface RedisWallMiddleware {
  (c: Context, next: Next): Promise<Response | void>;
  /** The limiter behind this middleware. */
  readonly limiter: Limiter;
}

/** What @hono/node-server adds. It is absent under `app.request`. */
function node(c: Context): { incoming?: IncomingMessage; outgoing?: ServerResponse } {
  return (c.env as object | undefined) ?? {};
}

const hono: Framework<Context> = {
  address: (c) => node(c).incoming?.socket.remoteAddress,
  forwardedFor: (c) => node(c).incoming?.headers["x-forwarded-for"],
  getResult: (c) => c.get("rateLimit") as unknown,
  setResult: (c, result) => c.set("rateLimit", result),
};

/** Middleware for Hono on Node. The result is `c.get("rateLimit")`. */
export function createRedisWall(config: RedisWallConfig): RedisWallMiddleware {
  const wall = new Wall(config, hono);
  const { refundIf, handler } = config;

  async function rediswall(c: Context, next: Next): Promise<void> {
    const { status, delayMs, headers, body, result } = await wall.admit(c);
    const { outgoing } = node(c);
    if (status !== 0) {
      const refusal = () => new Response(body, { status, headers: { "Content-Type": constants.jsonType } });
      c.res = (handler && result ? await handler(c, next, result) : refusal()) ?? c.res;
    } else if (delayMs === 0 || (await hold(delayMs, outgoing))) {
      await next();
      if (refundIf) wall.refundIf(result, outgoing, () => refundIf(c));
    } else {
      c.res = new Response(null, { status: 499 });
    }
    // Afterwards, since a handler may return a response of its own making. An inner limiter sets
    // headers only if it is closer to denying, so those already there stay.
    for (const [name, value] of headers) {
      if (c.res.headers.has(name)) continue;
      try {
        c.res.headers.set(name, value);
      } catch {
        // The headers of a fetched response are immutable. This copies the response, which is dearer.
        c.header(name, value);
      }
    }
  }
  return Object.assign(rediswall, { limiter: wall.limiter });
}
