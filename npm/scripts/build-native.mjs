// Builds the addon for this machine and puts it where the package loads it from.

import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync, rmSync } from "node:fs";

const root = new URL("../../", import.meta.url);
const messages = execFileSync(
  "cargo",
  ["build", "--release", "--locked", "--package", "rediswall-node", "--message-format", "json-render-diagnostics"],
  { cwd: root, encoding: "utf8", stdio: ["ignore", "pipe", "inherit"], maxBuffer: Infinity },
);
const library = messages
  .trim()
  .split("\n")
  .map((line) => JSON.parse(line))
  .findLast((message) => message.target?.name === "rediswall_node")
  .filenames.find((file) => /\.(so|dylib|dll)$/.test(file));

const addon = new URL(`npm/native/${process.platform}-${process.arch}.node`, root);
mkdirSync(new URL(".", addon), { recursive: true });
// Writing over a library would crash any process that has it loaded.
rmSync(addon, { force: true });
copyFileSync(library, addon);
