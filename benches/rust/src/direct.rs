//! Limiters that are called directly.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use governor::{Quota, RateLimiter};
use redis::IntoConnectionInfo;
use redis::cluster::ClusterClient;
use redis::io::tcp::TcpSettings;
use rediswall::{Ask, Limiter, Source};
use serde_json::json;

use crate::{Spec, address};

const FIXED_WINDOW: &str = "local n = redis.call('INCR', KEYS[1]) \
    if n == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end return {n, redis.call('PTTL', KEYS[1])}";

/// Answers each line, which is a slice's length in ms, with what `slice` got done: (operations, admitted).
fn slices(mut slice: impl FnMut(Instant) -> (usize, usize), local: impl Fn() -> u64) {
    for line in std::io::stdin().lines() {
        let start = Instant::now();
        let (ops, admitted) = slice(start + Duration::from_millis(line.unwrap().parse().unwrap()));
        println!(
            "{}",
            json!({ "ops": ops, "admitted": admitted, "seconds": start.elapsed().as_secs_f64(), "fallback": local() })
        );
    }
}

fn sum(counts: impl IntoIterator<Item = (usize, usize)>) -> (usize, usize) {
    counts.into_iter().fold((0, 0), |total, count| (total.0 + count.0, total.1 + count.1))
}

fn on_threads(spec: &Spec, ids: &[String], check: impl Fn(&String) -> bool + Sync) {
    let work = |thread: usize, end: Instant| {
        let (mut ids, mut count) = (ids.iter().cycle().skip(thread * ids.len() / spec.threads), (0, 0));
        while Instant::now() < end {
            count = (count.0 + 1000, count.1 + ids.by_ref().take(1000).filter(|id| check(id)).count());
        }
        count
    };
    let slice = |end| {
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..spec.threads).map(|thread| scope.spawn(move || work(thread, end))).collect();
            sum(threads.into_iter().map(|thread| thread.join().unwrap()))
        })
    };
    slices(slice, || 0);
}

fn on_tasks<F: Future<Output = bool> + Send>(
    spec: &Spec,
    runtime: &tokio::runtime::Runtime,
    ids: &'static [String],
    check: impl Fn(&'static str) -> F + Clone + Send + 'static,
    local: impl Fn() -> u64,
) {
    let next = Arc::new(AtomicUsize::new(0));
    let task = |end| {
        let (check, next) = (check.clone(), next.clone());
        async move {
            let mut count = (0, 0);
            while count.0 % 8 != 0 || Instant::now() < end {
                count = (
                    count.0 + 1,
                    count.1 + usize::from(check(&ids[next.fetch_add(1, Relaxed) % ids.len()]).await),
                );
            }
            count
        }
    };
    let all = async |end| {
        sum((0..spec.in_flight).map(|_| task(end)).collect::<tokio::task::JoinSet<_>>().join_all().await)
    };
    slices(|end| runtime.block_on(all(end)), local);
}

async fn operate(limiter: &Limiter, op: &str, id: &str, tier: &rediswall::Tier) -> bool {
    match op {
        "cost" => {
            limiter.check(Ask::new(id).cost(1 + id.as_bytes()[id.len() - 1] as u64)).await.unwrap().allowed()
        }
        "tier" => limiter.check(Ask::new(id).tier(tier)).await.unwrap().allowed(),
        "peek" => limiter.peek(id).await.unwrap().allowed(),
        "charge" => limiter.charge(id).await.unwrap().allowed(),
        "wait" => limiter.wait(id).await.unwrap().allowed(),
        "block" => limiter.block(id, Duration::from_secs(60)).await.is_ok(),
        "reset" => limiter.check(id).await.unwrap().allowed() && limiter.reset(id).await.is_ok(),
        "refund" => limiter.refund(&limiter.check(id).await.unwrap()).await.is_ok(),
        _ => limiter.check(id).await.unwrap().allowed(),
    }
}

fn one_script_each(
    spec: &'static Spec,
    runtime: &tokio::runtime::Runtime,
    ids: &'static [String],
    connection: impl redis::aio::ConnectionLike + Clone + Send + 'static,
) {
    let script = &*Box::leak(Box::new(redis::Script::new(FIXED_WINDOW)));
    let check = move |id: &'static str| {
        let mut connection = connection.clone();
        async move {
            let mut call = script.key(format!("{}:{id}", spec.name));
            let (count, _ttl): (u64, i64) =
                call.arg(spec.window_ms).invoke_async(&mut connection).await.unwrap();
            count <= spec.limit
        }
    };
    on_tasks(spec, runtime, ids, check, || 0);
}

pub fn run(spec: &Spec) {
    let skew = |n: usize| (spec.ids as f64).powf(n as f64 * 0.618_033_988_749_895 % 1.0) as usize;
    let ids = (0..spec.ids).map(|n| address(&spec.id_prefix, if spec.skewed { skew(n) } else { n }));
    let ids: &'static [String] = ids.collect::<Vec<_>>().leak();
    let (runtime, spec) = (spec.runtime(), &*Box::leak(Box::new(spec.clone())));
    let tcp = TcpSettings::default().set_nodelay(spec.no_delay);
    match spec.library.as_str() {
        "governor" => {
            let period = Duration::from_millis(spec.window_ms).div_f64(spec.limit as f64);
            let burst = NonZeroU32::new(spec.limit as u32).unwrap();
            let limiter = RateLimiter::keyed(Quota::with_period(period).unwrap().allow_burst(burst));
            on_threads(spec, ids, |id| limiter.check_key(id).is_ok());
        }
        "rediswall-blocking" => {
            let limiter = spec.builder().build_memory().unwrap();
            on_threads(spec, ids, |id| limiter.check(id).unwrap().allowed());
        }
        "script" if spec.url.starts_with("redis+cluster") => {
            let client =
                ClusterClient::builder([spec.url.replace("+cluster", "")]).tcp_settings(tcp).build().unwrap();
            one_script_each(spec, &runtime, ids, runtime.block_on(client.get_async_connection()).unwrap());
        }
        "script" => {
            let client =
                redis::Client::open(spec.url.as_str().into_connection_info().unwrap().set_tcp_settings(tcp))
                    .unwrap();
            one_script_each(
                spec,
                &runtime,
                ids,
                runtime.block_on(client.get_multiplexed_async_connection()).unwrap(),
            );
        }
        _ => {
            let (limiter, tier) =
                &*Box::leak(Box::new((spec.builder().build().unwrap(), spec.tier(spec.window_ms))));
            let local = || {
                limiter
                    .stats()
                    .decisions
                    .iter()
                    .filter(|it| it.source == Source::Fallback)
                    .map(|it| it.count)
                    .sum()
            };
            on_tasks(spec, &runtime, ids, move |id| operate(limiter, &spec.op, id, tier), local);
        }
    }
}
