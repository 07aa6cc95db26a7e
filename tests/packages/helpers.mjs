import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { samples } from "../support/samples.mjs";
import { freePort, kill, listening, run, startRedis } from "../support/servers.mjs";
import { root, TARGET } from "../support/worker.mjs";

/** The last commit, which is what an install from git sees. */
export const GIT_URL = `file://${root}`.replace(/\/$/, "");

/** Builds from source share the checkout's compiled dependencies, which saves minutes for each. */
export function sh(cwd, script, env = {}) {
  return execFileSync("sh", ["-ec", script], {
    cwd,
    encoding: "utf8",
    stdio: "pipe",
    env: { ...process.env, CARGO_TARGET_DIR: TARGET, ...env },
  });
}

/** Writes the README's quickstart to `file`, against a Redis of its own. */
export async function quickstart(t, dir, file, language) {
  const [server, port] = [await startRedis(t), await freePort()];
  writeFileSync(join(dir, file), samples("README.md", language, { url: server.url, port })[0].code);
  return { server, port };
}

export async function assertServes(t, dir, { server, port }, command, ...args) {
  await server.call("FLUSHALL");
  const child = run(t, command, args, { cwd: dir, stdio: ["ignore", "ignore", "inherit"] });
  await listening(port);
  const statuses = [];
  for (let n = 0; n < 101; n++)
    statuses.push((await fetch(`http://127.0.0.1:${port}/api/data`, { headers: { connection: "close" } })).status);
  assert.deepEqual(statuses, [...Array(100).fill(200), 429]);
  assert.equal((await server.call("KEYS", "rw:*{127.0.0.1}")).length, 1);
  await kill(child);
}
