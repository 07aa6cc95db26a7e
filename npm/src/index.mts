// Both module systems get the one CommonJS build, so that its classes exist only once.
export {
  createLimiter,
  createRedisWall,
  DEFAULT_TIERS,
  identifyAddress,
  prometheus,
  RedisWallError,
  RedisWallUnavailableError,
} from "./index.js";
export type * from "./index.js";
