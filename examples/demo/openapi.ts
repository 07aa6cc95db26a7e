import { STRATEGIES, TIERS } from "./plan";

const [text, integer] = [{ type: "string" }, { type: "integer" }];
const json = (properties: object): object => ({ "application/json": { schema: { type: "object", properties } } });

const limitHeaders = {
  "X-RateLimit-Limit": { description: "Requests allowed in each window", schema: integer },
  "X-RateLimit-Remaining": { description: "Requests that would still pass now", schema: integer },
  "X-RateLimit-Reset": { description: "When quota next returns, in unix seconds", schema: integer },
  "X-RateLimit-Policy": { description: "The limit, and the window in seconds", schema: text },
};
const retryAfter = { "Retry-After": { description: "Seconds until a retry succeeds", schema: integer } };

const responses = {
  200: {
    description: "Allowed. The body is the limiter's result.",
    headers: limitHeaders,
    content: json({
      allowed: { type: "boolean" },
      limit: integer,
      remaining: integer,
      resetAt: integer,
      delayMs: integer,
      tier: text,
      source: text,
    }),
  },
  400: { description: "No such tier", content: json({ error: text }) },
  429: {
    description: "Too many requests",
    headers: { ...limitHeaders, ...retryAfter },
    content: json({
      error: text,
      message: text,
      retryAfter: integer,
      limit: integer,
      remaining: integer,
      resetAt: { ...text, format: "date-time" },
    }),
  },
  503: {
    description: "The limiter cannot decide: Redis is down and the route fails closed, or too many checks are waiting",
    headers: retryAfter,
    content: json({ error: text, message: text }),
  },
};

const tierHeader = {
  name: "X-Tier",
  in: "header",
  description: Object.entries(TIERS)
    .map(([name, tier]) => `${name}: ${tier.limit} per ${tier.windowMs / 1000} s`)
    .join("; "),
  schema: { ...text, enum: Object.keys(TIERS), default: "free" },
};

const route = (summary: string): object => ({
  get: { tags: ["Limited routes"], summary, parameters: [tierHeader], responses },
});

export const openApi = {
  openapi: "3.1.0",
  info: {
    title: "rediswall demo",
    version: "1",
    description: "Each route has a limiter of its own. The [playground](/) draws them side by side.",
  },
  paths: {
    ...Object.fromEntries(STRATEGIES.map((strategy) => [`/api/${strategy}`, route(`Limited by ${strategy}`)])),
    "/api/fail-closed": route("Answers 503 while Redis is down"),
  },
};
