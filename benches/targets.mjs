// The contests that have targets. A contender with `peer` is one that ours are compared with: each
// ratio is taken against the fastest peer, and against any others named in `against`.

import { DAY, STRATEGIES } from "../tests/support/worker.mjs";

const each = (targets, more) =>
  Object.fromEntries(STRATEGIES.map((strategy, index) => [strategy, { strategy, goal: targets[index], ...more }]));

export const nodePeers = (more) => ({
  "rate-limit-redis": { peer: true, library: "rate-limit-redis" },
  "rate-limit-redis, auto-pipelined": { peer: true, library: "rate-limit-redis", autoPipelining: true },
  "rate-limiter-flexible": { peer: true, library: "rate-limiter-flexible", ...more },
  "rate-limiter-flexible, auto-pipelined": {
    peer: true,
    library: "rate-limiter-flexible",
    autoPipelining: true,
    ...more,
  },
});

const expressPeers = {
  "no limiter": { library: "none", aside: true },
  "express-rate-limit": { peer: true, library: "express-rate-limit" },
  "express-rate-limit, auto-pipelined": { peer: true, library: "express-rate-limit", autoPipelining: true },
};

const flood = { ids: 1, limit: 100, windowMs: 400 * DAY };

export const NODE = [
  {
    title: "Node, 256 in flight, 10,000 identifiers",
    contenders: { ...nodePeers(), ...each([2, 4, 3, 3]) },
    chart: "fixed-window",
  },
  {
    title: "Node, 256 in flight, one identifier",
    shared: { ids: 1 },
    contenders: { ...nodePeers(), ...each([10, 10, 10, 10, 10]) },
    chart: "sliding-window",
  },
  {
    title: "Node, one in flight",
    shared: { inFlight: 1 },
    contenders: { ...nodePeers(), ...each([0.8, 0.9, 0.9, 0.9, 0.9]) },
    chart: "sliding-window",
  },
  {
    title: "Node, one client flooding past its limit",
    shared: flood,
    contenders: {
      ...nodePeers(),
      "rate-limiter-flexible, inMemoryBlockOnConsumed": {
        library: "rate-limiter-flexible",
        blocksInMemory: true,
        aside: true,
      },
      "sliding-window": {
        goal: 20,
        countsCalls: true,
        against: { "rate-limiter-flexible, inMemoryBlockOnConsumed": undefined },
      },
    },
  },
  {
    title: "Express, 100 connections",
    shared: { framework: "express", inFlight: 100 },
    // Node accepts one connection in each turn of its loop, so a shorter slice would mostly time that.
    sliceMs: 2000,
    rounds: 21,
    contenders: {
      ...expressPeers,
      "four headers only": { library: "headers", aside: true },
      "sliding-window": { goal: 1.3, against: { "four headers only": 0.97 } },
    },
    chart: "sliding-window",
  },
  {
    title: "Express, 10 connections, 5 s",
    shared: { framework: "express", inFlight: 10 },
    sliceMs: 1000,
    rounds: 5,
    contenders: { ...expressPeers, ...each([1.15, 1.15, 1.15, 1.15, 1.15], { limit: 1e11 }) },
  },
].map((contest) => ({ language: "node", ...contest }));

export const pythonPeers = {
  "limits, redis-py": { peer: true, library: "limits", client: "redispy" },
  "limits, coredis": { peer: true, library: "limits", client: "coredis" },
};
const blocking = { blocking: true, inFlight: 1 };
const limits = { peer: true, library: "limits" };

export const PYTHON = [
  {
    title: "Python async, 64 in flight",
    shared: { inFlight: 64 },
    contenders: { ...pythonPeers, "sliding-window": { goal: 10 } },
    chart: "sliding-window",
  },
  {
    title: "Python blocking",
    shared: blocking,
    contenders: { limits, "sliding-window": { goal: 1.5 } },
    chart: "sliding-window",
  },
  {
    title: "Python memory://",
    shared: { ...blocking, url: "memory://" },
    contenders: { limits, "sliding-window": { goal: 10 }, "fixed-window": { strategy: "fixed-window", goal: 10 } },
    chart: "sliding-window",
  },
  {
    title: "FastAPI, 50 connections",
    shared: { framework: "fastapi", inFlight: 50 },
    sliceMs: 1000,
    rounds: 11,
    contenders: {
      "no limiter": { library: "none", aside: true },
      slowapi: { peer: true, library: "slowapi", headers: true },
      "slowapi, without its headers": { library: "slowapi", headers: false, aside: true },
      "four headers only": { library: "headers", aside: true },
      middleware: { goal: 3, against: { "slowapi, without its headers": undefined, "four headers only": undefined } },
      "four headers from a dependency": { library: "headers", op: "dependency", aside: true },
      dependency: { op: "dependency", goal: 3, against: { "four headers from a dependency": undefined } },
    },
    chart: "middleware",
  },
].map((contest) => ({ language: "python", ...contest }));

export const rustPeers = {
  "one script per check, one thread": { peer: true, library: "script" },
  "one script per check, TCP_NODELAY": { peer: true, library: "script", noDelay: true },
  "one script per check, two workers": { peer: true, library: "script", threads: 2 },
};
const tasks = (goal) => ({ ...rustPeers, "one thread": { goal }, "two workers": { threads: 2, goal } });

export const RUST = [
  {
    title: "Rust, 256 tasks, 10,000 identifiers",
    shared: { strategy: "fixed-window" },
    contenders: tasks(1.5),
    chart: "one thread",
  },
  {
    title: "Rust, 256 tasks, one identifier",
    shared: { strategy: "fixed-window", ids: 1 },
    contenders: tasks(5),
    chart: "one thread",
  },
  ...[1, 2].map((threads) => ({
    title: `Rust memory://, ${threads === 1 ? "one thread" : "two threads"}`,
    shared: { url: "memory://", strategy: "token-bucket", threads },
    contenders: {
      "governor, keyed": { peer: true, library: "governor" },
      "token-bucket": { library: "rediswall-blocking", goal: 1 },
    },
    chart: "token-bucket",
  })),
].map((contest) => ({ language: "rust", ...contest }));
