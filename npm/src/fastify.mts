export { createRedisWall } from "./fastify.js";
export type * from "./fastify.js";
