/** Node fires a longer timer at once. */
export const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** Resolves true after `ms`, or false as soon as any of `signals` aborts. */
export function sleep(ms: number, ...signals: (AbortSignal | undefined)[]): Promise<boolean> {
  return new Promise((resolve) => {
    const due = performance.now() + ms;
    let timer: NodeJS.Timeout | undefined;
    const finish = (slept: boolean): void => {
      clearTimeout(timer);
      for (const signal of signals) signal?.removeEventListener("abort", abort);
      resolve(slept);
    };
    const abort = (): void => finish(false);
    // Timers count from the start of the loop's turn, so they can also fire a little early.
    const check = (): void => {
      const left = due - performance.now();
      if (left > 0) timer = setTimeout(check, Math.min(Math.ceil(left), LONGEST_TIMER_MS));
      else finish(true);
    };
    if (signals.some((signal) => signal?.aborted)) return abort();
    for (const signal of signals) signal?.addEventListener("abort", abort);
    check();
  });
}
