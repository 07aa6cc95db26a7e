// Sends a script call through the user's own Redis client.

import type { Writable } from "node:stream";

export interface Transport {
  readonly cluster: boolean;
  /** Something that changes when the client makes a new connection. */
  connection(): unknown;
  /** Sockets to cork while many small calls are sent, for a client that would write each one separately. */
  sockets(): (Writable | undefined)[];
  send(command: "eval" | "evalsha", script: string, keys: string[], argument: string): Promise<unknown>;
}

type IoredisEval = (script: string, keyCount: number, ...rest: string[]) => Promise<unknown>;

interface Ioredis {
  isCluster?: boolean;
  stream?: Writable;
  nodes?(role: "master"): Ioredis[];
  evalBuffer: IoredisEval;
  evalshaBuffer: IoredisEval;
}

type NodeRedisEval = (script: string, options: { keys: string[]; arguments: string[] }) => Promise<unknown>;

interface NodeRedis {
  socketEpoch?: number;
  getSlotMaster?: unknown;
  withTypeMapping(mapping: Record<number, unknown>): NodeRedis;
  eval: NodeRedisEval;
  evalSha: NodeRedisEval;
}

/** The RESP type of a bulk string. */
const BLOB_STRING = "$".charCodeAt(0);

function ioredis(client: Ioredis): Transport {
  return {
    cluster: client.isCluster === true,
    connection: () => client.stream,
    sockets: () => (client.nodes?.("master") ?? [client]).map((node) => node.stream),
    send: (command, script, keys, argument) =>
      command === "eval"
        ? client.evalBuffer(script, keys.length, ...keys, argument)
        : client.evalshaBuffer(script, keys.length, ...keys, argument),
  };
}

function nodeRedis(client: NodeRedis): Transport {
  // A view of the same client whose replies are buffers. The client itself is unchanged.
  const binary = client.withTypeMapping({ [BLOB_STRING]: Buffer });
  return {
    cluster: typeof client.getSlotMaster === "function",
    connection: () => client.socketEpoch,
    sockets: () => [],
    send: (command, script, keys, argument) =>
      binary[command === "eval" ? "eval" : "evalSha"](script, { keys, arguments: [argument] }),
  };
}

/** Undefined for anything but a client; the core says what is wrong with it, or connects to it. */
export function transportFor(redis: unknown): Transport | undefined {
  const client = redis as Partial<Ioredis & NodeRedis> | null | undefined;
  if (typeof client?.evalshaBuffer === "function") return ioredis(client as Ioredis);
  if (typeof client?.evalSha === "function" && typeof client.withTypeMapping === "function") {
    return nodeRedis(client as NodeRedis);
  }
  return undefined;
}
