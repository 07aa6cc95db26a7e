//! What each strategy promises, in Redis and in the local store alike.

use std::time::Duration;

use rediswall::Source;
use rediswall::bindings::Query;
use serde_json::{Value, json};

use crate::rig::{Rig, START, STRATEGIES, options, per_minute};
use crate::support::Server;

fn everywhere(strategy: &str, tier: Value, test: impl Fn(&mut Rig)) {
    let server = Server::start();
    for place in [Some(&server), None] {
        test(&mut Rig::new(place, options(strategy, tier.clone())));
    }
}

#[test]
fn the_limit_is_admitted_and_a_retry_succeeds_exactly_when_promised() {
    for strategy in STRATEGIES {
        everywhere(strategy, per_minute(5), |rig| {
            assert_eq!(rig.admitted("a", 8), 5, "{strategy}");
            assert_eq!(rig.admitted("b", 1), 1);
            let wait = rig.check("a").retry_after().unwrap().as_millis() as u64;
            rig.jump(wait - 1);
            assert!(!rig.check("a").allowed(), "{strategy}");
            rig.jump(1);
            assert!(rig.check("a").allowed(), "{strategy}");
            rig.jump(120_000);
            assert_eq!(rig.remaining("a"), 5);
        });
    }
}

#[test]
fn a_burst_across_the_boundary_passes_a_fixed_window_but_not_a_sliding_one() {
    for (strategy, expected) in
        [("fixed-window", 200), ("sliding-window", 100), ("sliding-window-counter", 108)]
    {
        everywhere(strategy, per_minute(100), |rig| {
            rig.jump(55_000);
            let before = rig.admitted("a", 100);
            rig.jump(10_000);
            assert_eq!(before + rig.admitted("a", 100), expected, "{strategy}");
        });
    }
}

#[test]
fn a_token_bucket_recovers_sooner_than_a_sliding_window() {
    for (strategy, expected) in [("token-bucket", 10), ("sliding-window", 0)] {
        everywhere(strategy, per_minute(100), |rig| {
            rig.admitted("a", 100);
            rig.jump(6_000);
            assert_eq!(rig.admitted("a", 100), expected);
        });
    }
}

#[test]
fn retry_after_is_the_true_wait_not_the_whole_window() {
    everywhere("sliding-window", json!({ "limit": 2, "windowMs": 10_000 }), |rig| {
        assert!(rig.check("a").allowed());
        rig.jump(6_000);
        assert!(rig.check("a").allowed());
        rig.jump(1_000);
        assert_eq!(rig.check("a").verdict().retry_after_secs(), Some(3));
    });
}

#[test]
fn a_leaky_bucket_spaces_a_burst_evenly() {
    everywhere("leaky-bucket", per_minute(20), |rig| {
        for place in 0..20 {
            assert_eq!(rig.check("a").delay(), Duration::from_secs(3 * place));
        }
        assert!(!rig.check("a").allowed());
    });
}

#[test]
fn a_token_bucket_does_not_drift() {
    everywhere("token-bucket", json!({ "limit": 3, "windowMs": 1000 }), |rig| {
        let mut admitted = 0;
        for _ in 0..=1000 {
            admitted += rig.admitted("a", 1);
            rig.jump(70);
        }
        assert_eq!(admitted, 3 + 3 * 70);
    });
}

#[test]
fn a_denied_cost_spends_nothing() {
    for strategy in STRATEGIES {
        everywhere(strategy, per_minute(10), |rig| {
            assert_eq!([8, 5, 1].map(|cost| rig.ask(Query::Check, "a", cost).allowed()), [true, false, true]);
            let never = rig.ask(Query::Check, "a", 11);
            assert_eq!(
                (never.allowed(), never.retry_after(), never.verdict().reset_at),
                (false, None, START)
            );
        });
    }
}

#[test]
fn usage_carries_over_when_the_limit_changes() {
    for strategy in ["sliding-window", "fixed-window", "token-bucket", "sliding-window-counter"] {
        everywhere(strategy, per_minute(10), |rig| {
            rig.admitted("a", 10);
            let raised = rig.run(rig.query(Query::Peek, "a", &per_minute(1000), 1)).unwrap().unwrap();
            assert_eq!(raised.remaining(), 990, "{strategy}");
        });
    }
}

#[test]
fn a_clock_that_steps_back_frees_nothing() {
    for strategy in STRATEGIES {
        everywhere(strategy, per_minute(10), |rig| {
            rig.admitted("a", 6);
            rig.now.unix_ms = START - 90_000;
            let early = rig.admitted("a", 10);
            rig.now.unix_ms = START;
            assert_eq!(early + rig.admitted("a", 10), 4, "{strategy}");
        });
    }
}

#[test]
fn a_refund_after_a_reset_creates_no_quota() {
    for strategy in STRATEGIES {
        everywhere(strategy, per_minute(10), |rig| {
            let old = rig.ask(Query::Check, "a", 4);
            rig.reset("a");
            assert!(rig.ask(Query::Check, "a", 4).allowed());
            rig.refund(&old);
            assert_eq!(rig.remaining("a"), 6, "{strategy}");
        });
    }
}

#[test]
fn a_flood_is_denied_locally_but_only_briefly_and_only_for_the_same_check() {
    let server = Server::start();
    let mut rig = Rig::new(Some(&server), options("sliding-window", per_minute(1)));
    rig.admitted("a", 256);
    assert_eq!(rig.check("a").source(), Source::Redis);
    rig.jump(249);
    let cached = rig.check("a");
    assert_eq!((cached.source(), cached.retry_after()), (Source::Cache, Some(Duration::from_millis(59_751))));
    rig.jump(1);
    assert_eq!([rig.check("a").source(), rig.check("a").source()], [Source::Redis, Source::Cache]);
    assert!(rig.run(rig.query(Query::Check, "a", &per_minute(2), 1)).unwrap().unwrap().allowed());
    rig.admitted("a", 300);
    rig.reset("a");
    assert!(rig.check("a").allowed());
}

#[test]
fn callers_whose_clocks_are_ten_seconds_apart_gain_nothing() {
    let server = Server::start();
    for strategy in STRATEGIES {
        let options = options(strategy, json!({ "limit": 1, "windowMs": 9_000 }));
        let [mut slow, mut fast] =
            [(); 2].map(|()| Rig::new(Some(&server), options.clone()).with_time(&server));
        fast.now.unix_ms += 10_000;
        let (first, second) = (slow.check("a"), fast.check("a"));
        let same_window = first.verdict().at / 9_000 == second.verdict().at / 9_000;
        assert_eq!((first.allowed(), second.source()), (true, Source::Redis));
        assert_eq!(second.allowed(), strategy == "fixed-window" && !same_window, "{strategy}");
        assert!(second.verdict().at - first.verdict().at < 9_000);
    }
}

/// The most that the counter admits in any one window from these arrivals, and in all.
fn counter_peak_and_total(limit: u64, arrivals: impl Iterator<Item = u64>) -> (usize, usize) {
    let mut rig = Rig::new(None, options("sliding-window-counter", per_minute(limit)));
    let admit = |time: &u64| {
        rig.now.unix_ms = START + time;
        rig.check("a").allowed()
    };
    let admitted: Vec<_> = arrivals.filter(admit).collect();
    let within =
        |(index, from): (usize, &u64)| admitted[index..].partition_point(|time| *time < from + 60_000);
    (admitted.iter().enumerate().map(within).max().unwrap(), admitted.len())
}

/// Prints the figures in `docs/strategies.md`.
#[test]
fn the_counter_stays_within_its_documented_error() {
    let worst = std::iter::repeat_n(59_999, 1000).chain(60_000..120_000);
    assert_eq!(counter_peak_and_total(1000, worst).0, 1999);
    for (limit, load, bound) in [(100, 1.0, 1.2), (100, 2.0, 1.06), (1000, 1.0, 1.06), (1000, 2.0, 1.02)] {
        let (mut rng, mut time) = (fastrand::Rng::with_seed(1), 0.0);
        let arrivals = std::iter::repeat_with(|| {
            time -= (1.0 - rng.f64()).ln() * 60_000.0 / (load * limit as f64);
            time as u64
        });
        let (peak, total) = counter_peak_and_total(limit, arrivals.take_while(|time| *time < 6_000_000));
        println!("limit {limit}, offered {load}x: peak {peak}, mean {}", total as f64 / 100.0);
        assert!(peak as f64 <= bound * limit as f64 && total as u64 <= limit * 100);
    }
}
