// Turns a contest's slices into a Markdown table, and the headline ratios into a chart.

import { median } from "./contest.mjs";

const rateOf = (slices) => median(slices.map((slice) => slice.rate));
const digits = (ratio) => ratio.toFixed(ratio < 10 ? 2 : 1);

/** Each round's slices ran close together, so ratios are taken within a round. */
function compare(ours, theirs) {
  const ratios = ours.map((slice, round) => slice.rate / theirs[round].rate);
  return { ratio: median(ratios), low: Math.min(...ratios), high: Math.max(...ratios) };
}

function describe({ ratio, low, high }, target) {
  const verdict = target ? `, target ${target}: ${ratio >= target ? "met" : "**missed**"}` : "";
  return `${digits(ratio)}x (${digits(low)} to ${digits(high)})${verdict}`;
}

export function report({ title, contenders, chart }, results) {
  const labels = Object.keys(contenders);
  const [best] = labels
    .filter((label) => contenders[label].peer)
    .sort((a, b) => rateOf(results[b]) - rateOf(results[a]));
  const isHttp = "p99" in results[best][0];
  const rows = labels.map((label) => {
    const [{ peer, aside, goal, against = {}, countsCalls }, slices] = [contenders[label], results[label]];
    const middle = (field) => median(slices.map((slice) => slice[field]));
    const notes = peer || aside ? [label === best ? "the base" : ""] : [describe(compare(slices, results[best]), goal)];
    for (const [other, bar] of Object.entries(against))
      notes.push(`against "${other}" ${describe(compare(slices, results[other]), bar)}`);
    if (countsCalls) {
      const denials = slices.slice(1).reduce((sum, slice) => sum + slice.ops, 0);
      notes.push(`${((1000 * (slices.at(-1).calls - slices[0].calls)) / denials).toFixed(2)} Redis calls per 1,000`);
    }
    const detail = isHttp
      ? ["p50", "p95", "p99"].map((field) => middle(field).toFixed(1)).join(" / ")
      : middle("redisUs") > 0.005
        ? middle("redisUs").toFixed(2)
        : "";
    return [label, Number(rateOf(slices).toPrecision(3)).toLocaleString("en"), detail, notes.join("; ")];
  });
  const head = ["", "per second", isHttp ? "p50 / p95 / p99, ms" : "Redis CPU, µs", "ratio (range)"];
  const table = [head, ["---", "--:", "--:", "---"], ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
  const bar = chart && { title: `${title}: ${chart}`, peer: best, ratio: compare(results[chart], results[best]).ratio };
  return { text: `### ${title}\n\n${table}\n`, bar };
}

/** Bars on a logarithmic scale, which start from the peer's speed. */
export function drawChart(bars) {
  const x = (ratio) => Math.round(450 + 75 * Math.log2(ratio));
  const height = 60 + 36 * bars.length;
  const grid = [1, 2, 4, 8, 16].map(
    (tick) =>
      `<path d="M${x(tick)} 46V${height - 8}" stroke="${tick === 1 ? "#555" : "#ddd"}"/><text x="${x(tick)}" y="40" text-anchor="middle" fill="#555">${tick}x</text>`,
  );
  const rows = bars.map(({ title, peer, ratio }, index) => {
    const [y, left, right] = [52 + 36 * index, x(Math.min(ratio, 1)), x(Math.max(ratio, 1))];
    return [
      `<text x="12" y="${y + 11}">${title}</text><text x="12" y="${y + 25}" font-size="11" fill="#666">against ${peer}</text>`,
      `<rect x="${left}" y="${y + 3}" width="${right - left}" height="20" fill="${ratio < 1 ? "#c2410c" : "#0f766e"}"/>`,
      `<text x="${right + 6}" y="${y + 18}" font-weight="bold">${digits(ratio)}x</text>`,
    ].join("");
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 ${height}" font-family="sans-serif" font-size="13">`,
    `<rect width="860" height="${height}" fill="#fff"/><text x="12" y="22" font-weight="bold" font-size="15">Throughput against the fastest peer in the same run</text>`,
    ...grid,
    ...rows,
    "</svg>\n",
  ].join("\n");
}
