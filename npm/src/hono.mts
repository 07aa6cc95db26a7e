export { createRedisWall } from "./hono.js";
export type * from "./hono.js";
