import assert from "node:assert/strict";
import { test } from "node:test";
import { tempDir } from "../support/servers.mjs";
import { root, TARGET } from "../support/worker.mjs";
import { GIT_URL, quickstart, sh } from "./helpers.mjs";

const SOURCES = {
  "the packaged crate"(dir) {
    sh(
      root,
      `cargo package --locked --allow-dirty --package rediswall && tar -xzf ${TARGET}/package/rediswall-*.crate -C ${dir}`,
    );
    return `--path ${dir}/rediswall-*`;
  },
  "a git dependency": () => `rediswall --git ${GIT_URL}`,
};

for (const [name, source] of Object.entries(SOURCES)) {
  test(name, async (t) => {
    const dir = tempDir(t);
    sh(dir, `cargo new app && cd app && cargo add ${source(dir)} && cargo add tokio --features macros,rt-multi-thread`);
    const { server } = await quickstart(t, dir, "app/src/main.rs", "rust");
    const printed = sh(`${dir}/app`, "cargo run --quiet && cargo run --quiet", {
      REDIS_URL: server.url,
      CARGO_PROFILE_DEV_DEBUG: "line-tables-only",
    });
    assert.deepEqual(printed.match(/\d+/g), ["99", "98"]);
  });
}
