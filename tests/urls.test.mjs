// The limiter's own connection and its configuration, which are the same in every language.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { fallback, redis } from "./support/faults.mjs";
import { freePort, listening, REDIS_SERVER, run, startRedis, tempDir, until } from "./support/servers.mjs";
import { hundred, Worker } from "./support/worker.mjs";

const LANGUAGES = ["node", "python", "rust"];

/** Each language spends 40 of the same 100. */
async function assertShared(t, url) {
  for (const [index, language] of LANGUAGES.entries()) {
    const worker = await Worker.start(t, language, { url }, { timeoutMs: 5000 });
    assert.deepEqual(
      await worker.load("é {a}\n", 40),
      redis([40, 40, 20][index]),
      JSON.stringify(await worker.send("events")),
    );
  }
}

function certificates(t) {
  const dir = tempDir(t);
  const openssl = (name, ...more) => {
    const key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", `${name}.key`];
    execFileSync("openssl", ["req", "-x509", ...key, "-subj", `/CN=${name}`, "-out", `${name}.crt`, ...more], {
      cwd: dir,
      stdio: "pipe",
    });
  };
  openssl("ca");
  openssl(
    "leaf",
    "-CA",
    "ca.crt",
    "-CAkey",
    "ca.key",
    "-addext",
    "subjectAltName=IP:127.0.0.1",
    "-addext",
    "basicConstraints=CA:FALSE",
  );
  const [ca, cert, key] = ["ca.crt", "leaf.crt", "leaf.key"].map((file) => join(dir, file));
  return {
    ca,
    query: `?ca=${ca}&cert=${cert}&key=${key}`,
    config: [`tls-ca-cert-file ${ca}`, `tls-cert-file ${cert}`, `tls-key-file ${key}`],
  };
}

test("a user, an encoded password, a database number and an IPv6 host", async (t) => {
  const server = await startRedis(t, "bind 127.0.0.1 ::1", "user app on >p@ss/w:rd,# ~* +@all");
  await assertShared(t, `redis://app:${encodeURIComponent("p@ss/w:rd,#")}@[::1]:${server.port}/3`);
  assert.match(await server.call("INFO", "keyspace"), /^# Keyspace\s+db3:keys=1,/);
});

test("a Unix socket", async (t) => {
  const path = join(tempDir(t), "redis.sock");
  await startRedis(t, `unixsocket ${path}`, "requirepass secret");
  await assertShared(t, `unix://${path}?pass=secret&db=1`);
});

test("TLS with a private CA and a client certificate", async (t) => {
  const [{ query, config }, port] = [certificates(t), await freePort()];
  await startRedis(t, `tls-port ${port}`, ...config);
  await assertShared(t, `rediss://127.0.0.1:${port}${query}`);
});

test("TLS trusts the system's roots, and nothing else", async (t) => {
  const [{ ca, config }, port] = [certificates(t), await freePort()];
  await startRedis(t, `tls-port ${port}`, "tls-auth-clients no", ...config);
  const stranger = await Worker.start(t, "rust", { url: `rediss://127.0.0.1:${port}` }, { timeoutMs: 5000 });
  assert.deepEqual(await stranger.load("a"), fallback(1));
  assert.match((await stranger.send("events"))[0].message, /certificate/);
  const before = process.env.SSL_CERT_FILE;
  t.after(() => (before ? (process.env.SSL_CERT_FILE = before) : delete process.env.SSL_CERT_FILE));
  process.env.SSL_CERT_FILE = ca;
  await assertShared(t, `rediss://127.0.0.1:${port}`);
});

test("a Cluster with TLS and a password", async (t) => {
  const [{ query, config }, port] = [certificates(t), await freePort()];
  const more = ["cluster-enabled yes", "tls-cluster yes", "cluster-announce-ip 127.0.0.1", "requirepass secret"];
  const server = Object.assign(await startRedis(t, `tls-port ${port}`, ...config, ...more), { password: "secret" });
  await server.call("CLUSTER", "ADDSLOTS", ...Array.from({ length: 16_384 }, (_, slot) => slot));
  await until(async () => (await server.call("CLUSTER", "INFO")).includes("cluster_state:ok"));
  await assertShared(t, `rediss+cluster://:secret@127.0.0.1:${await freePort()},127.0.0.1:${port}${query}`);
});

test("Sentinel with TLS, two passwords and a database number", async (t) => {
  const [{ query, config }, primary, sentinel, dir] = [certificates(t), await freePort(), await freePort(), tempDir(t)];
  await startRedis(t, `tls-port ${primary}`, "requirepass data", ...config);
  const lines = [
    `dir ${dir}`,
    "bind 127.0.0.1",
    "port 0",
    `tls-port ${sentinel}`,
    "tls-replication yes",
    ...config,
    "requirepass watch",
  ];
  writeFileSync(
    join(dir, "conf"),
    [...lines, `sentinel monitor main 127.0.0.1 ${primary} 1`, "sentinel auth-pass main data"].join("\n"),
  );
  run(t, REDIS_SERVER, [join(dir, "conf"), "--sentinel"]);
  await listening(sentinel);
  await assertShared(
    t,
    `rediss+sentinel://:data@127.0.0.1:${await freePort()},127.0.0.1:${sentinel}/main/2${query}&sentinel_password=watch`,
  );
});

test("a bad URL or configuration gives one message in every language, without the password", async (t) => {
  const workers = LANGUAGES.map((language) => new Worker(t, language));
  const tier = (fields) => ({ tiers: { t: { limit: 1, windowMs: 1000, ...fields } } });
  for (const [options, expected] of [
    [{ redis: "http://:hunter2@127.0.0.1" }, /^redis must be a valid URL .* it must start with redis:\/\//],
    [{ redis: "hunter2@127.0.0.1:6379" }, /it must start with/],
    [{ redis: "redis://:hunter2@127.0.0.1:99999" }, /invalid port number/],
    [{ redis: "redis://app:hunter2/x@127.0.0.1" }, /percent-encoded/],
    [{ redis: "redis://:hunter2@127.0.0.1/hunter2" }, /Invalid database number$/],
    [{ redis: "redis://127.0.0.1?hunter2" }, /unknown parameter; redis:\/\/ takes none$/],
    [{ redis: "redis://:hunter2@127.0.0.1:1,127.0.0.1:2" }, /take several hosts$/],
    [{ redis: "redis+sentinel://:hunter2@127.0.0.1" }, /needs a service name/],
    [{ redis: "rediss://:hunter2@127.0.0.1?ca=/no/such/file" }, /ca parameter cannot be read/],
    [{ defaultTier: "gold" }, /^default_tier must be one of "t"; got "gold"$/],
    [{ timeoutMs: 0 }, /^timeout_ms must be a whole number from 1 to 3600000; got 0$/],
    [{ strategy: undefined }, /^strategy must be one of "sliding-window", .*; got nothing$/],
    [tier({ windowMs: 0 }), /^tiers.t.window_ms must be a whole number from 1 to 34560000000; got 0$/],
    [tier({ limit: 1e12 + 1 }), /^tiers.t.limit must be a whole number from 0 to 1000000000000; got 1000000000001$/],
    [tier({ burst: 2 }), /^tiers.t.burst must be left out with sliding-window/],
    [{ tiers: { t: { limits: [] } } }, /^tiers.t.limits must be a list of 1 to 16 limits; got 0$/],
  ]) {
    const [node, python, rust] = await Promise.all(
      workers.map((it) => it.build(undefined, hundred({ redis: "memory://", ...options }))),
    );
    assert.match(rust.error, expected);
    assert.doesNotMatch(rust.error, /hunter2/);
    assert.equal(python.error, rust.error);
    // Each language spells a field as its users write it.
    assert.equal(
      node.error,
      rust.error.replace(/_([a-z])/g, (_, letter) => letter.toUpperCase()),
    );
  }
});
