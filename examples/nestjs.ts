// NestJS runs on Express by default, so a wall is ordinary middleware: npx ts-node examples/nestjs.ts

import "reflect-metadata";
import { Controller, Get, type MiddlewareConsumer, Module, type NestModule, Post, Req } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import type { Request } from "express";
import { createRedisWall, DEFAULT_TIERS } from "rediswall";

const redis = process.env.REDIS_URL ?? "memory://";
const api = createRedisWall({ redis, strategy: "token-bucket", tiers: DEFAULT_TIERS, defaultTier: "free" });
const login = createRedisWall({
  redis,
  strategy: "sliding-window",
  tiers: { login: { limit: 5, windowMs: 60_000 } },
  defaultTier: "login",
});

@Controller()
class AppController {
  @Get("data")
  data(@Req() req: Request): object {
    return { remaining: req.rateLimit?.remaining };
  }

  @Post("login")
  logIn(): object {
    return { ok: true };
  }
}

@Module({ controllers: [AppController] })
class AppModule implements NestModule {
  configure(consumer: MiddlewareConsumer): void {
    consumer.apply(api).forRoutes(AppController).apply(login).forRoutes("login");
  }
}

void NestFactory.create(AppModule).then((app) => app.listen(process.env.PORT ?? 3000, "127.0.0.1"));
