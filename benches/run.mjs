// node benches/run.mjs [node] [python] [rust] [wide] [soak] [--only TEXT] [--write]
//
// --write puts the tables, and the chart if all three languages ran, into the docs.

import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { root } from "../tests/support/worker.mjs";
import { contest } from "./contest.mjs";
import { drawChart, report } from "./report.mjs";
import { soak } from "./soak.mjs";
import { NODE, PYTHON, RUST } from "./targets.mjs";
import { WIDE } from "./wide.mjs";

const GROUPS = { node: NODE, python: PYTHON, rust: RUST, wide: WIDE };
const options = { only: { type: "string", default: "" }, write: { type: "boolean" } };
const { values, positionals: groups } = parseArgs({ options, allowPositionals: true });
execFileSync(`${root}scripts/need`, ["redis-server", "wrk"], { stdio: "inherit" });

function publish(group, text) {
  const page = `${root}docs/performance.md`;
  const section = RegExp(`(?<=<!-- ${group} -->\n)[^]*?(?=<!-- end -->)`);
  writeFileSync(
    page,
    readFileSync(page, "utf8").replace(section, () => `\n${text}\n`),
  );
}

const bars = [];
for (const group of groups) {
  const tables = group === "soak" ? [await soak()] : [];
  if (group === "soak") console.log(tables[0]);
  for (const entry of group === "soak" ? [] : GROUPS[group].filter(({ title }) => title.includes(values.only))) {
    process.stderr.write(`${entry.title} `);
    const { text, bar } = report(entry, await contest(entry));
    console.log(text);
    tables.push(text);
    if (bar) bars.push(bar);
  }
  if (values.write) publish(group, tables.join("\n"));
}
if (["node", "python", "rust"].every((group) => groups.includes(group))) {
  const chart = values.write ? "docs/images/benchmark.svg" : "target/benchmark.svg";
  writeFileSync(`${root}${chart}`, drawChart(bars));
  console.log(`The chart is in ${chart}.`);
}
