// Draws one lane for each strategy.

const [LEFT, RIGHT, LANE] = [250, 990, 88];
const WINDOWS_SHOWN = 3.6;

function shape(name, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

function outcome({ allowed, delayMs }) {
  return !allowed ? "denied" : delayMs > 0 ? "delayed" : "admitted";
}

function* marks(sent, result, top, x) {
  const [kind, left] = [outcome(result), x(sent)];
  if (result.source === "fallback")
    yield shape("rect", { class: "fallback", x: left - 4, y: top + 2, width: 8, height: 10 });
  if (kind === "denied") return yield shape("path", { class: kind, d: `M${left - 3} ${top + 63}l6 6m0 -6l-6 6` });
  const leaves = x(sent + result.delayMs);
  if (kind === "delayed") yield shape("path", { class: "wait", d: `M${left} ${top + 50}L${leaves} ${top + 26}` });
  yield shape("circle", { class: kind, cx: leaves, cy: top + 26, r: 3.2 });
}

function* lane({ strategy, circuit }, index, answers, usesRedis, x) {
  const top = index * LANE;
  const count = (kind) => answers.filter(({ results }) => outcome(results[index]) === kind).length;
  yield shape("rect", { class: "lane", y: top, width: 1000, height: LANE - 6, rx: 6 });
  yield shape("text", { class: "name", x: 12, y: top + 25 }, strategy);
  const summary = `${count("admitted")} at once, ${count("delayed")} delayed, ${count("denied")} denied`;
  yield shape("text", { class: "note", id: strategy, x: 12, y: top + 46 }, summary);
  yield shape(
    "text",
    { class: `note ${circuit}`, x: 12, y: top + 65 },
    `circuit ${usesRedis ? circuit : "not in use"}`,
  );
  for (const { sent, results } of answers) yield* marks(sent, results[index], top, x);
}

export function draw(svg, { tier: { windowMs }, lanes, usesRedis, skew }, run) {
  const now = Date.now() + skew;
  const [start, span, bottom] = [run?.start ?? now, WINDOWS_SHOWN * windowMs, lanes.length * LANE];
  const x = (time) => LEFT + ((RIGHT - LEFT) * (time - start)) / span;
  const rule = (kind, time) => shape("path", { class: kind, d: `M${x(time)} 0V${bottom}` });
  const parts = lanes.flatMap((each, index) => [...lane(each, index, run?.answers ?? [], usesRedis, x)]);
  for (let time = Math.ceil(start / windowMs) * windowMs; time < start + span; time += windowMs)
    parts.push(rule("boundary", time));
  for (let ms = 0; ms < span; ms += 2000)
    parts.push(shape("text", { class: "note", x: x(start + ms) - 8, y: bottom + 16 }, `${ms / 1000} s`));
  if (run && now < start + span) parts.push(rule("now", now));
  svg.replaceChildren(...parts);
}
