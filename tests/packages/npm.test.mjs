import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { tempDir } from "../support/servers.mjs";
import { root } from "../support/worker.mjs";
import { assertServes, GIT_URL, quickstart, sh } from "./helpers.mjs";

const NEWEST_NODE = `${root}.tools/release/bin/node`;
const bin = (name) => `${root}node_modules/.bin/${name}`;
const TYPES = `tiers: DEFAULT_TIERS, defaultTier: "free", strategy: "token-bucket"`;

/** Installs with no Rust toolchain on the PATH and no install scripts. */
function project(t, packages) {
  const dir = tempDir(t);
  const PATH = process.env.PATH.split(":")
    .filter((entry) => !/cargo|rustup/.test(entry))
    .join(":");
  sh(dir, `npm init -y && npm install --ignore-scripts ${packages}`, { PATH });
  return dir;
}

function typecheck(dir, source) {
  for (const file of ["use.mts", "use.cts"]) writeFileSync(join(dir, file), source);
  sh(dir, `${bin("tsc")} --strict --noEmit --module nodenext --types node use.mts use.cts >&2`);
}

test("the packed tarball", async (t) => {
  const out = tempDir(t);
  const tarball = join(out, sh(root, `npm pack --silent --pack-destination ${out}`).trim().split("\n").at(-1));
  const dir = project(t, `${tarball} express ioredis @types/express @types/node@20`);
  const place = await quickstart(t, dir, "app.mjs", "js");

  await t.test("runs the quickstart on this Node and the newest, by import and by require", async (t) => {
    const asCommonJs = readFileSync(join(dir, "app.mjs"), "utf8").replaceAll(
      /^import (.*) from (.*);$/gm,
      "const $1 = require($2);",
    );
    writeFileSync(join(dir, "app.cjs"), asCommonJs);
    for (const node of [process.execPath, NEWEST_NODE]) {
      for (const file of ["app.mjs", "app.cjs"]) await assertServes(t, dir, place, node, file);
    }
  });

  await t.test("can be bundled by the documented recipe", async (t) => {
    const [recipe] = readFileSync(`${root}docs/deployment.md`, "utf8").match(/(?<=^npx )esbuild .*$/m);
    sh(dir, `${root}node_modules/.bin/${recipe}`);
    await assertServes(t, dir, place, process.execPath, "bundle.cjs");
  });

  await t.test("has types that are right", () => {
    sh(out, `${bin("attw")} ${tarball} >&2`);
    typecheck(
      dir,
      `import express from "express";
      import { Redis } from "ioredis";
      import { createRedisWall, DEFAULT_TIERS, type RedisWallConfig } from "rediswall";
      const config: RedisWallConfig = { redis: new Redis(), ${TYPES}, tierFn: (req) => req.get("x-plan") };
      express().use("/api", createRedisWall(config)).get("/:id", createRedisWall(config), (req, res) => res.json([req.params.id.length, req.rateLimit?.remaining]));
      // @ts-expect-error: callbacks are typed by Express
      createRedisWall({ ...config, tierFn: (req) => req.nothing });`,
    );
  });

  await t.test("has types that need no Express", (t) => {
    typecheck(
      project(t, `${tarball} fastify redis @types/node@20`),
      `import Fastify from "fastify";
      import { createClient } from "redis";
      import { DEFAULT_TIERS } from "rediswall";
      import { createRedisWall } from "rediswall/fastify";
      Fastify().addHook("onRequest", createRedisWall({ redis: createClient(), ${TYPES} })).get("/", (request) => request.rateLimit);`,
    );
  });
});

test("the packages of a release", async (t) => {
  const out = tempDir(t);
  sh(
    root,
    `mkdir ${out}/addons && cp npm/native/*.node ${out}/addons/${process.platform}-${process.arch}${process.platform === "linux" ? "-gnu" : ""}.node`,
  );
  sh(root, `node npm/scripts/assemble-release.mjs ${out}/addons ${out}/npm && cd ${out} && npm pack ./npm/*`);
  const dir = project(t, `${out}/*.tgz express ioredis`);
  await assertServes(t, dir, await quickstart(t, dir, "app.mjs", "js"), process.execPath, "app.mjs");
  assert.throws(
    () => sh(dir, "rm -r node_modules/rediswall-*; node app.mjs"),
    /has no native binary for .* install Rust/,
  );
});

test("a git URL", async (t) => {
  const dir = tempDir(t);
  sh(dir, `npm init -y && npm install git+${GIT_URL} express ioredis`);
  await assertServes(t, dir, await quickstart(t, dir, "app.mjs", "js"), process.execPath, "app.mjs");
});
