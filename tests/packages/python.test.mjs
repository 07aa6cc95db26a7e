import { test } from "node:test";
import { tempDir } from "../support/servers.mjs";
import { root } from "../support/worker.mjs";
import { assertServes, GIT_URL, quickstart, sh } from "./helpers.mjs";

const SOURCES = {
  "the wheel": (dir) => sh(root, `.venv/bin/maturin build --release --locked --out ${dir} && echo ${dir}/*.whl`),
  // Dated now, or Cargo would take the checkout's build for one of these sources.
  "the sdist": (dir) =>
    sh(root, `SOURCE_DATE_EPOCH=$(date +%s) .venv/bin/maturin sdist --out ${dir} && echo ${dir}/*.tar.gz`),
  "a git URL": () => `git+${GIT_URL}`,
};

for (const [name, source] of Object.entries(SOURCES)) {
  test(name, async (t) => {
    const dir = tempDir(t);
    sh(dir, `python3 -m venv env && env/bin/pip install fastapi uvicorn ${source(dir).trim().split("\n").at(-1)}`);
    const place = await quickstart(t, dir, "main.py", "python");
    await assertServes(t, dir, place, "env/bin/uvicorn", "main:app", "--port", place.port, "--log-level", "warning");
  });
}
