//! An axum server with a strict limit on one route: `cargo run --example axum --features tower`.

use std::env;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::routing::{get, post};
use axum::{Extension, Router};
use rediswall::{Decision, Limiter, RedisWallLayer, Strategy, Tier};

async fn data(Extension(decision): Extension<Arc<Decision>>) -> String {
    format!("{} left\n", decision.remaining())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let base = Limiter::builder().redis(env::var("REDIS_URL").unwrap_or("memory://".into()));
    let api = base.clone().strategy(Strategy::TokenBucket).default_tiers().default_tier("free").build()?;
    let login = base
        .strategy(Strategy::SlidingWindow)
        .tier("login", Tier::new(5, Duration::from_secs(60)))
        .default_tier("login")
        .build()?;

    let app = Router::new()
        .route("/login", post(async || "welcome\n").layer(RedisWallLayer::builder(login).build()?))
        .route("/data", get(data))
        .layer(RedisWallLayer::builder(api).build()?);

    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
