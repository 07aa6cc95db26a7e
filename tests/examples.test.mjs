// The examples, and the demo in a real browser. SCREENSHOTS names a folder to save pictures in.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { test } from "node:test";
import { chromium } from "playwright-core";
import { freePort, listening, run, startRedis } from "./support/servers.mjs";
import { root, TARGET } from "./support/worker.mjs";

const tsNode = (file) => [process.execPath, [`${root}node_modules/ts-node/dist/bin.js`, file]];

async function start(t, [command, args], redisUrl = "memory://") {
  const port = await freePort();
  run(t, command, args, {
    cwd: root,
    stdio: ["ignore", "ignore", "inherit"],
    env: { ...process.env, PORT: port, REDIS_URL: redisUrl },
  });
  await listening(port);
  return `http://127.0.0.1:${port}`;
}

for (const [name, command] of Object.entries({
  NestJS: tsNode("examples/nestjs.ts"),
  axum: [`${TARGET}/debug/examples/axum`, []],
})) {
  test(`the ${name} example limits logins more strictly than data`, async (t) => {
    const base = await start(t, command, (await startRedis(t)).url);
    const logins = await Promise.all(Array.from({ length: 7 }, () => fetch(`${base}/login`, { method: "POST" })));
    assert.equal(logins.filter((response) => response.status === 429).length, 2);
    const data = await fetch(`${base}/data`);
    assert.equal(data.headers.get("x-ratelimit-limit"), "100");
    assert.match(await data.text(), RegExp(data.headers.get("x-ratelimit-remaining")));
  });
}

test("the demo", async (t) => {
  const server = await startRedis(t);
  const base = await start(t, tsNode("docs/demo.ts"), server.url);
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? execSync("command -v chromium").toString().trim(),
  });
  t.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1040, height: 680 } });
  const trouble = [];
  page.on("pageerror", (error) => trouble.push(error));
  page.on("request", (request) => request.url().startsWith(base) || trouble.push(request.url()));
  const save = (name) => process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });
  const counts = async (strategy) => (await page.locator(`#${strategy}`).textContent()).match(/\d+/g).map(Number);
  const sent = (total) =>
    page.waitForFunction(
      (n) =>
        globalThis.document
          .querySelector("#fixed-window")
          ?.textContent.match(/\d+/g)
          .reduce((a, b) => +a + +b) === n,
      total,
    );

  await t.test("draws a burst across a boundary passing the fixed window alone", async () => {
    await page.goto(base, { waitUntil: "load" });
    await page.getByText("circuit CLOSED").first().waitFor();
    await page.getByRole("button", { name: "Across a boundary" }).click();
    await sent(16);
    await save("boundary");
    assert.deepEqual(await counts("sliding-window"), [8, 0, 8]);
    assert.ok((await counts("fixed-window"))[0] > 8 && (await counts("leaky-bucket"))[1] > 0);
  });

  await t.test("shows the fallback take over when Redis stops", async () => {
    await page.getByRole("button", { name: "Bursty" }).click();
    await sent(10);
    await server.kill();
    await page.getByText("circuit OPEN").first().waitFor();
    await sent(30);
    await save("playground");
    assert.deepEqual(await counts("sliding-window"), [16, 0, 14]);
    assert.equal(await page.locator("rect.fallback").count(), 100);
    assert.equal((await fetch(`${base}/api/fail-closed`)).status, 503);
  });

  await t.test("sends requests from Swagger UI in the chosen tier", async () => {
    await page.goto(`${base}/api-docs`);
    await page.getByText("Limited by token-bucket").click();
    await page.locator(".parameters select").selectOption("pro");
    await page.getByRole("button", { name: "Execute" }).click();
    await page.getByText("x-ratelimit-limit: 80").scrollIntoViewIfNeeded();
    await save("swagger");
    const documented = await page
      .locator("tr.response[data-code]")
      .evaluateAll((rows) => rows.map((row) => row.dataset.code));
    assert.deepEqual(documented, ["200", "400", "429", "503"]);
  });

  assert.deepEqual(trouble, []);
});
