// Sends the chosen traffic, and keeps what came of it.

import { draw } from "./timeline.mjs";

const spread = (count, from, gap) => Array.from({ length: count }, (_, n) => from + n * gap);

/** When to send, in windows since the start. `edge` is when a fixed window ends. */
const PATTERNS = {
  steady: ({ limit }) => spread(limit * 4, 0, 1 / (1.5 * limit)),
  bursty: ({ limit }) => [0, 0.6, 1.9].flatMap((start) => spread(limit + 2, start, 0.012)),
  boundary: ({ limit }, edge) => [edge - 0.17, edge + 0.04].flatMap((start) => spread(limit, start, 0.018)),
};

const status = document.querySelector("#status");
let server;
let run;

async function ask(path, method = "GET") {
  try {
    return await (await fetch(path, { method })).json();
  } catch {
    status.textContent = "The demo server is not answering.";
  }
}

async function refresh() {
  const state = await ask("/playground");
  if (!state) return;
  server = { ...state, skew: state.now - Date.now() };
  document.querySelector("#limit").textContent =
    `${state.tier.limit} requests per ${state.tier.windowMs / 1000} seconds`;
  status.textContent = state.usesRedis
    ? "On Redis. Stop it to see the fallback take over."
    : "On memory://. Set REDIS_URL to use Redis.";
}

function start(pattern) {
  const { windowMs } = server.tier;
  const now = Date.now() + server.skew;
  run?.timers.forEach(clearTimeout);
  const [id, answers] = [crypto.randomUUID(), []];
  const send = async () => {
    const sent = Date.now() + server.skew;
    const answer = await ask(`/playground/${id}`, "POST");
    if (answer) answers.push({ sent, results: answer.results });
  };
  const edge = Math.ceil(now / windowMs + 0.2) - now / windowMs;
  run = {
    start: now,
    answers,
    timers: PATTERNS[pattern](server.tier, edge).map((at) => setTimeout(send, at * windowMs)),
  };
}

await refresh();
setInterval(refresh, 400);
setInterval(() => draw(document.querySelector("#timeline"), server, run), 50);

const buttons = document.querySelectorAll("button");
for (const button of buttons) {
  button.addEventListener("click", () => {
    for (const other of buttons) other.setAttribute("aria-pressed", other === button);
    start(button.dataset.pattern);
  });
}
