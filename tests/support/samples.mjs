// The code samples in the docs.

import { readFileSync } from "node:fs";
import { root } from "./worker.mjs";

/** The samples of one language in a page, each with its heading, pointed at a test's own Redis and port. */
export function samples(page, language, { url, port }) {
  const found = [];
  let heading;
  for (const [, title, fence, code] of readFileSync(`${root}${page}`, "utf8").matchAll(
    /^#+ (.*)$|^```(\w*)\n([^]*?)^```$/gm,
  )) {
    heading = title ?? heading;
    if (fence === language)
      found.push({ heading, code: code.replaceAll("redis://localhost", url).replaceAll(/\b3000\b/g, port) });
  }
  return found;
}
