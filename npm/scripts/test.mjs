// `npm test`: the Node package's tests. `npm test -- --coverage` adds a coverage report.

import { execFileSync, spawnSync } from "node:child_process";
import { readdirSync } from "node:fs";

execFileSync("scripts/need", ["redis-server"], { stdio: "inherit" });
const flags = process.argv.slice(2).map((flag) => (flag === "--coverage" ? "--experimental-test-coverage" : flag));
const files = readdirSync("npm/test")
  .filter((name) => name.endsWith(".test.mjs"))
  .map((name) => `npm/test/${name}`);
process.exitCode =
  spawnSync(process.execPath, ["--test", "--test-reporter=spec", ...flags, ...files], { stdio: "inherit" }).status ?? 1;
