// Runs contenders in turn, in short repeated slices, so that a drifting machine affects all alike.
//
// A contender is a process that is given its spec as JSON. A direct one answers each line, a slice's
// length in ms, with { ops, admitted, seconds, fallback }. One with a `framework` serves HTTP for wrk.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { createInterface } from "node:readline";
import { promisify } from "node:util";
import { freePort, listening, run, startRedis } from "../tests/support/servers.mjs";
import { PYTHON, root, TARGET } from "../tests/support/worker.mjs";

export const RUST = `${TARGET}/release/rediswall-bench`;

const DEFAULTS = {
  library: "rediswall",
  client: "ioredis",
  strategy: "sliding-window",
  op: "check",
  limit: 1e9,
  windowMs: 3_600_000,
  ids: 10_000,
  idPrefix: "203",
  skewed: false,
  inFlight: 256,
  blocking: false,
  threads: 0,
};

export const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

/** Runs `body` with something that stands in for a test's context, and cleans up after it. */
export async function scoped(body) {
  const cleanups = [];
  try {
    return await body({ after: (cleanup) => cleanups.push(cleanup) });
  } finally {
    for (const cleanup of cleanups.reverse()) await cleanup();
  }
}

async function launch(scope, language, spec) {
  if (spec.framework) spec.port = await freePort();
  const [command, ...args] = {
    node: [process.execPath, `${root}benches/node/${spec.framework ? "server" : "direct"}.mjs`],
    python: [PYTHON, `${root}benches/python/main.py`],
    rust: [RUST],
  }[language];
  const env = { ...process.env, NODE_ENV: "production" };
  const child = run(scope, command, [...args, JSON.stringify(spec)], { stdio: ["pipe", "pipe", "inherit"], env });
  if (spec.framework) {
    await listening(spec.port);
    return async (ms) => {
      const load = [
        "-t1",
        `-c${spec.inFlight}`,
        `-d${Math.ceil(ms / 1000)}`,
        "-s",
        `${root}benches/wrk.lua`,
        `http://127.0.0.1:${spec.port}/`,
      ];
      return JSON.parse((await promisify(execFile)("wrk", load)).stdout.trim().split("\n").at(-1));
    };
  }
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  return async (ms) => {
    child.stdin.write(`${ms}\n`);
    return JSON.parse((await lines.next()).value);
  };
}

async function cpuSeconds(server) {
  const info = await server.call("INFO", "cpu");
  return [...info.matchAll(/^used_cpu_(?:sys|user):([\d.]+)/gm)].reduce((sum, match) => sum + Number(match[1]), 0);
}

/** Identifiers are used in turn, so the number that a correct limiter admits follows from the total. */
function verify(label, spec, slices) {
  const total = (field) => slices.reduce((sum, slice) => sum + slice[field], 0);
  const [rounds, extra] = [Math.floor(total("ops") / spec.ids), total("ops") % spec.ids];
  const expected = extra * Math.min(rounds + 1, spec.limit) + (spec.ids - extra) * Math.min(rounds, spec.limit);
  assert.equal(total("admitted"), expected, `${label} admitted the wrong number`);
  assert.equal(
    slices.some((slice) => slice.fallback),
    Boolean(spec.withoutRedis),
    `${label}: who answered`,
  );
}

/**
 * Gives each contender's slices, by label. `contenders` maps labels to specs, which extend `shared`.
 * `backend` may start something other than one Redis.
 */
export function contest({ language, shared, contenders, rounds = 21, sliceMs = 150, backend = startRedis }) {
  return scoped(async (scope) => {
    const server = await backend(scope);
    const entries = [];
    for (const [label, own] of Object.entries(contenders)) {
      const spec = {
        ...DEFAULTS,
        url: server.url,
        target: server.target,
        name: `bench${entries.length}`.padEnd(8, "-"),
        ...shared,
        ...own,
      };
      const slice = await launch(scope, spec.language ?? language, spec);
      entries.push({ label, spec, slice, slices: [await slice(Math.min(sliceMs * 4, 2000))] });
    }
    for (let round = 0; round < rounds; round++) {
      for (const { slice, slices } of round % 2 ? entries.toReversed() : entries) {
        const before = server.call && (await cpuSeconds(server));
        const result = await slice(sliceMs);
        const redisUs = server.call && (((await cpuSeconds(server)) - before) * 1e6) / result.ops;
        slices.push({ ...result, redisUs, rate: result.ops / result.seconds });
        process.stderr.write(".");
      }
    }
    process.stderr.write("\n");
    for (const { label, spec, slices } of entries) verify(label, spec, slices);
    return Object.fromEntries(entries.map(({ label, slices }) => [label, slices.slice(1)]));
  });
}
