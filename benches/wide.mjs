// Every operation, option and kind of traffic, to find whatever is slow. These have no targets.

import { startRelay } from "../tests/support/relay.mjs";
import { absentRedis, startCluster, startRedis } from "../tests/support/servers.mjs";
import { DAY, STRATEGIES } from "../tests/support/worker.mjs";
import { nodePeers, pythonPeers, rustPeers } from "./targets.mjs";

const plain = { "plain check": { peer: true } };
const OPERATIONS = {
  ...plain,
  "varied costs": { op: "cost" },
  "two limits": { op: "limits" },
  "tier object": { op: "tier" },
  peek: { op: "peek" },
  charge: { op: "charge" },
  wait: { op: "wait" },
  block: { op: "block" },
  "check, then refund": { op: "refund" },
  "check, then reset": { op: "reset" },
};
const pair = { "fixed-window": { strategy: "fixed-window" }, "sliding-window": {} };
const peers = { node: nodePeers(), python: pythonPeers, rust: rustPeers };
const inFlight = (language) => (language === "python" ? 64 : 256);

async function distant(scope) {
  const relay = Object.assign(await startRelay(scope, (await startRedis(scope)).port), { replyDelayMs: 1 });
  return { target: relay.target, url: `redis://127.0.0.1:${relay.target.port}` };
}

async function cluster(scope) {
  const { target } = await startCluster(scope);
  return { target, url: `redis+cluster://127.0.0.1:${target.cluster[0]}` };
}

async function dead(scope) {
  const { target, url } = await absentRedis(scope);
  return { target, url };
}

const TRAFFIC = {
  "one in flight": { shared: { inFlight: 1 } },
  "100 identifiers": { shared: { ids: 100 } },
  "a million identifiers": { shared: { ids: 1e6 } },
  "skewed traffic": { shared: { ids: 100_000, skewed: true } },
  "identifiers of 60 bytes": { shared: { idPrefix: "k".repeat(52) } },
  "1 ms of added round trip": { backend: distant },
  "Cluster of three": { backend: cluster },
};

const perLanguage = (language) =>
  [
    ...["sliding-window", "token-bucket"].map((strategy) => ({
      title: `operations, ${strategy}`,
      shared: { strategy },
      contenders: OPERATIONS,
    })),
    ...Object.entries(TRAFFIC).map(([title, more]) => ({
      title,
      contenders: { ...peers[language], ...pair },
      ...more,
    })),
    {
      title: "limits and log lengths",
      shared: { ids: 1000, windowMs: 400 * DAY },
      contenders: {
        "limit 1,000,000, 1,000 identifiers": { peer: true, limit: 1e6 },
        "limit 5, 100,000 identifiers": { limit: 5, ids: 1e5 },
        "entries expiring throughout": { windowMs: 1000 },
      },
    },
    {
      title: "without Redis",
      backend: dead,
      shared: { client: "url" },
      contenders: { "memory://": { peer: true, url: "memory://" }, "the fallback": { withoutRedis: true } },
    },
  ].map((it) => ({
    ...it,
    language,
    title: `${language}: ${it.title}`,
    shared: { inFlight: inFlight(language), ...it.shared },
  }));

const blockingPython = {
  title: "python: blocking operations",
  language: "python",
  shared: { blocking: true, inFlight: 1 },
  contenders: OPERATIONS,
};

const ADAPTERS = { fastify: "node", koa: "node", hono: "node", starlette: "python", axum: "rust" };
const adapters = Object.entries(ADAPTERS).map(([framework, language]) => ({
  title: `${framework}, 100 connections`,
  language,
  shared: { framework, inFlight: 100 },
  sliceMs: 1000,
  rounds: 3,
  contenders: { "no limiter": { peer: true, library: "none" }, "sliding-window": {} },
}));

/** The peers have these operations too, though rate-limit-redis has no charge or block. */
const SHARED_OPERATIONS = ["peek", "charge", "block", "check, then refund", "check, then reset"].map((title) => {
  const hasIt = ([, { library }]) => library !== "rate-limit-redis" || !["charge", "block"].includes(title);
  return {
    title: `${title}, against the peers`,
    shared: OPERATIONS[title],
    contenders: { ...Object.fromEntries(Object.entries(peers.node).filter(hasIt)), ...pair },
  };
});

const nodeOnly = [
  ...SHARED_OPERATIONS,
  {
    title: "clients",
    contenders: {
      ioredis: { peer: true },
      "ioredis 5": { client: "ioredis5" },
      "node-redis": { client: "node-redis" },
      URL: { client: "url" },
    },
  },
  {
    title: "memory://",
    shared: { url: "memory://", client: "url" },
    contenders: Object.fromEntries(STRATEGIES.map((strategy, n) => [strategy, { strategy, peer: n === 0 }])),
  },
].map((it) => ({ ...it, language: "node", title: `node: ${it.title}` }));

export const WIDE = [...["node", "python", "rust"].flatMap(perLanguage), blockingPython, ...nodeOnly, ...adapters].map(
  (it) => ({
    rounds: 5,
    ...it,
  }),
);
