import type { Context, Next } from "koa";
import { constants } from "./native";
import type { Awaitable, Limiter, MiddlewareConfig, RateLimitResult } from "./types";
import { type Framework, hold, Wall } from "./wall";

export interface RedisWallConfig extends MiddlewareConfig<Context> {
  /** Which finished responses get their request's cost back. */
  refundIf?: (ctx: Context) => Awaitable<boolean | undefined>;
  /** Answers a denial in place of the JSON 429. The headers are already set. */
  handler?: (ctx: Context, next: Next, result: RateLimitResult) => unknown;
}

export interface RedisWallMiddleware {
  (ctx: Context, next: Next): Promise<void>;
  /** The limiter behind this middleware. */
  readonly limiter: Limiter;
}

const koa: Framework<Context> = {
  address: (ctx) => ctx.ip,
  forwardedFor: (ctx) => ctx.req.headers["x-forwarded-for"],
  getResult: (ctx) => ctx.state.rateLimit as unknown,
  setResult: (ctx, result) => (ctx.state.rateLimit = result),
};

/** Middleware for Koa. The result is at `ctx.state.rateLimit`. */
export function createRedisWall(config: RedisWallConfig): RedisWallMiddleware {
  const wall = new Wall(config, koa);
  const { refundIf, handler } = config;

  async function rediswall(ctx: Context, next: Next): Promise<void> {
    const { status, delayMs, headers, body, result } = await wall.admit(ctx);
    for (const [name, value] of headers) ctx.set(name, value);
    try {
      if (status === 0) {
        if (refundIf) wall.refundIf(result, ctx.res, () => refundIf(ctx));
        if (delayMs === 0 || (await hold(delayMs, ctx.res))) await next();
      } else if (handler && result) {
        await handler(ctx, next, result);
      } else {
        ctx.status = status;
        ctx.type = constants.jsonType;
        ctx.body = body;
      }
    } catch (error) {
      // Koa's error response keeps only the headers that the error carries.
      if (error instanceof Error) {
        Reflect.set(error, "headers", { ...Object.fromEntries(headers), ...(Reflect.get(error, "headers") as object) });
      }
      throw error;
    }
  }
  return Object.assign(rediswall, { limiter: wall.limiter });
}
