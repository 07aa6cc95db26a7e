export { createRedisWall } from "./koa.js";
export type * from "./koa.js";
