//! One contender; see `benches/contest.mjs` for the protocol.

mod direct;
mod soak;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use rediswall::{Builder, Limiter, RedisWallLayer, Strategy, Tier};
use serde::Deserialize;
use tokio::runtime::Runtime;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    library: String,
    url: String,
    name: String,
    strategy: String,
    op: String,
    limit: u64,
    window_ms: u64,
    ids: usize,
    id_prefix: String,
    /// An identifier's share falls with its rank, as 1/rank.
    skewed: bool,
    in_flight: usize,
    /// Threads that check, or the runtime's workers. Zero means a current-thread runtime.
    threads: usize,
    no_delay: bool,
    port: u16,
}

impl Spec {
    fn tier(&self, window_ms: u64) -> Tier {
        Tier::new(self.limit, Duration::from_millis(window_ms)).max_delay(Duration::from_secs(400 * 86_400))
    }

    fn builder(&self) -> Builder {
        let strategy = Strategy::ALL.iter().find(|it| it.to_string() == self.strategy).unwrap();
        let tier = match self.op.as_str() {
            "limits" => Tier::all([self.tier(self.window_ms), self.tier(self.window_ms * 2)]),
            _ => self.tier(self.window_ms),
        };
        Limiter::builder()
            .redis(&self.url)
            .name(&self.name)
            .strategy(*strategy)
            .tier("t", tier)
            .default_tier("t")
    }

    fn runtime(&self) -> Runtime {
        match self.threads {
            0 => tokio::runtime::Builder::new_current_thread().enable_all().build(),
            threads => {
                tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()
            }
        }
        .unwrap()
    }
}

fn address(prefix: &str, number: usize) -> String {
    format!("{prefix}.{}.{}.{}", number >> 16, number >> 8 & 255, number & 255)
}

async fn serve(spec: &Spec) {
    let mut app = Router::new().route("/", axum::routing::get(async || r#"{"ok":true}"#));
    if spec.library == "rediswall" {
        let limiter = spec.builder().on_error(|_| std::process::exit(1)).build().unwrap();
        app = app.layer(RedisWallLayer::builder(limiter).build().unwrap());
    }
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", spec.port)).await.unwrap();
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await.unwrap();
}

fn main() {
    let spec: Spec = serde_json::from_str(&std::env::args().nth(1).unwrap()).unwrap();
    match spec.op.as_str() {
        "spray" => println!("{}", spec.runtime().block_on(soak::spray(&spec))),
        "log" => println!("{}", soak::long_log(&spec)),
        _ if spec.port > 0 => spec.runtime().block_on(serve(&spec)),
        _ => direct::run(&spec),
    }
}
