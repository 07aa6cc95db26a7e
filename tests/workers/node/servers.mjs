// The Node servers for tests/http.test.mjs, which describes their routes.

import { once } from "node:events";
import { createServer } from "node:http";
import { getRequestListener } from "@hono/node-server";
import express5 from "express";
import express4 from "express4";
import Fastify from "fastify";
import { Hono } from "hono";
import Koa from "koa";
import { createRedisWall } from "rediswall";
import { createRedisWall as fastifyWall } from "rediswall/fastify";
import { createRedisWall as honoWall } from "rediswall/hono";
import { createRedisWall as koaWall } from "rediswall/koa";

const counts = { handled: 0, denied: 0 };

function configure(options, header, callbacks) {
  return {
    ...options,
    identifierFn: (req) => header(req, "x-id"),
    tierFn: async (req) =>
      header(req, "x-tier")?.startsWith("{") ? JSON.parse(header(req, "x-tier")) : header(req, "x-tier"),
    costFn: (req) => Number(header(req, "x-cost") ?? 1),
    skip: (req) => header(req, "x-skip") !== undefined,
    onLimitReached: () => counts.denied++,
    onError: () => {},
    refundIf: options.refundIf && callbacks.refundIf,
    handler: options.handler && callbacks.handler,
  };
}

function respond(status, result) {
  counts.handled++;
  return [Number(status ?? 200), { remaining: result?.remaining ?? null }];
}

const fromHeaders = (req, name) => req.headers[name];

function expressApp(express, routes) {
  const app = express()
    .set("env", "test")
    .get("/counts", (_req, res) => res.json(counts));
  const callbacks = {
    refundIf: (_req, res) => res.statusCode < 400,
    handler: (_req, res, _next, result) => res.status(418).send(`limit ${result.limit}`),
  };
  for (const [path, walls] of routes) {
    app.get(
      path,
      ...walls.map((options) => createRedisWall(configure(options, fromHeaders, callbacks))),
      (req, res) => {
        const [status, body] = respond(req.get("x-status"), req.rateLimit);
        res.status(status).json(body);
      },
    );
  }
  return app;
}

const listeners = {
  express5: (routes) => expressApp(express5, routes),
  express4: (routes) => expressApp(express4, routes),

  async fastify(routes) {
    const app = Fastify().get("/counts", async () => counts);
    const callbacks = {
      refundIf: (_request, reply) => reply.statusCode < 400,
      handler: (_request, reply, _done, result) => reply.code(418).send(`limit ${result.limit}`),
    };
    for (const [path, walls] of routes) {
      const onRequest = walls.map((options) => fastifyWall(configure(options, fromHeaders, callbacks)));
      app.get(path, { onRequest }, (request, reply) => {
        const [status, body] = respond(request.headers["x-status"], request.rateLimit);
        reply.code(status).send(body);
      });
    }
    await app.ready();
    return app.routing;
  },

  koa(routes) {
    const app = Object.assign(new Koa(), { silent: true });
    const callbacks = {
      refundIf: (ctx) => ctx.status < 400,
      handler: (ctx, _next, result) => Object.assign(ctx, { status: 418, body: `limit ${result.limit}` }),
    };
    for (const [path, walls] of routes) {
      for (const options of walls) {
        const wall = koaWall(configure(options, fromHeaders, callbacks));
        app.use((ctx, next) => (ctx.path === path ? wall(ctx, next) : next()));
      }
    }
    app.use((ctx) => {
      [ctx.status, ctx.body] =
        ctx.path === "/counts" ? [200, counts] : respond(ctx.headers["x-status"], ctx.state.rateLimit);
    });
    return app.callback();
  },

  hono(routes) {
    const app = new Hono().get("/counts", (c) => c.json(counts)).onError((_error, c) => c.text("failed", 500));
    const callbacks = {
      refundIf: (c) => c.res.status < 400,
      handler: (c, _next, result) => c.text(`limit ${result.limit}`, 418),
    };
    for (const [path, walls] of routes) {
      app.get(
        path,
        ...walls.map((options) => honoWall(configure(options, (c, name) => c.req.header(name), callbacks))),
        (c) => {
          const [status, body] = respond(c.req.header("x-status"), c.get("rateLimit"));
          return Response.json(body, { status });
        },
      );
    }
    return getRequestListener(app.fetch);
  },
};

export async function serve(framework, routes) {
  console.warn = () => {};
  const server = createServer(await listeners[framework](Object.entries(routes))).listen(0, "127.0.0.1");
  await once(server, "listening");
  return server.address().port;
}
