//! An outage hands out no fresh quota, and what it admits is written back.

use rediswall::bindings::Query;
use serde_json::{Value, json};

use crate::rig::{Link, Rig, STRATEGIES, options};
use crate::support::Server;

const DAY: u64 = 86_400_000;

/// Runs a test for each strategy with two processes, whose limit of 100 refills too slowly to matter.
fn with_two_processes(test: impl Fn(&Server, &mut Rig, &mut Rig)) {
    for strategy in STRATEGIES {
        println!("{strategy}");
        let server = Server::start();
        let options = options(strategy, json!({ "limit": 100, "windowMs": DAY, "maxDelayMs": DAY }));
        test(&server, &mut Rig::new(Some(&server), options.clone()), &mut Rig::new(Some(&server), options));
    }
}

fn recover(rig: &mut Rig, other: &mut Rig) {
    rig.link = Link::Up;
    rig.pass(30_000);
    other.now = rig.now;
}

#[test]
fn the_fallback_starts_from_what_was_last_seen() {
    with_two_processes(|_, rig, other| {
        other.admitted("a", 90);
        rig.admitted("a", 5);
        rig.link = Link::Refused;
        assert_eq!((rig.admitted("a", 100), rig.admitted("never seen", 150)), (5, 100));
    });
}

#[test]
fn usage_is_written_back_once_on_top_of_what_others_spent() {
    with_two_processes(|_, rig, other| {
        rig.admitted("a", 10);
        rig.link = Link::Refused;
        rig.admitted("a", 30);
        other.admitted("a", 7);
        recover(rig, other);
        assert_eq!((other.remaining("a"), rig.remaining("a")), (53, 53));
        rig.link = Link::Refused;
        rig.admitted("b", 5);
        recover(rig, other);
        assert_eq!(other.remaining("a"), 53, "a second outage adds nothing");
    });
}

#[test]
fn a_write_back_is_capped_at_capacity_and_cannot_be_refunded() {
    with_two_processes(|_, rig, other| {
        rig.admitted("a", 1);
        rig.link = Link::Refused;
        let local = rig.ask(Query::Check, "a", 60);
        other.admitted("a", 89);
        recover(rig, other);
        rig.refund(&local);
        assert_eq!(other.remaining("a"), 0);
        assert!(other.ask(Query::Check, "a", 0).allowed(), "usage is at the limit, not past it");
    });
}

#[test]
fn counters_that_redis_lost_are_restored_even_if_they_were_idle() {
    with_two_processes(|server, rig, other| {
        (0..300).for_each(|n| assert_eq!(rig.admitted(&format!("idle {n}"), 2), 2));
        rig.admitted("a", 10);
        rig.block("locked", DAY);
        rig.link = Link::Refused;
        rig.admitted("a", 30);
        server.run::<()>(&["FLUSHALL"]);
        recover(rig, other);
        assert_eq!((other.remaining("a"), other.check("locked").allowed()), (60, false));
        assert!((0..300).all(|n| other.remaining(&format!("idle {n}")) == 98));
    });
}

#[test]
fn a_check_never_overtakes_its_own_write_back() {
    with_two_processes(|_, rig, _| {
        rig.link = Link::Refused;
        (0..500).for_each(|n| assert!(rig.ask(Query::Check, &n.to_string(), 100).allowed()));
        rig.link = Link::Up;
        rig.jump(30_000);
        let ticket = rig.submit(rig.query(Query::Check, "250", &Value::Null, 1));
        rig.pump();
        assert!(!rig.outcome(ticket).unwrap().unwrap().unwrap().allowed());
    });
}

#[test]
fn a_reset_by_another_process_is_not_undone() {
    with_two_processes(|_, rig, other| {
        rig.admitted("a", 100);
        rig.block("a", DAY);
        other.reset("a");
        rig.link = Link::Refused;
        rig.admitted("b", 5);
        recover(rig, other);
        assert_eq!(other.remaining("a"), 100);
    });
}

#[test]
fn refunds_resets_and_blocks_during_an_outage_reach_redis() {
    with_two_processes(|_, rig, other| {
        rig.admitted("reset", 100);
        rig.link = Link::Refused;
        rig.reset("reset");
        rig.admitted("reset", 3);
        rig.block("blocked", DAY);
        rig.admitted("refunded", 2);
        let spent = rig.ask(Query::Check, "refunded", 20);
        rig.refund(&spent);
        recover(rig, other);
        assert_eq!(["reset", "blocked", "refunded"].map(|who| other.remaining(who)), [97, 0, 98]);
    });
}

#[test]
fn usage_that_no_longer_counts_is_not_written_back() {
    with_two_processes(|server, rig, other| {
        rig.link = Link::Refused;
        rig.admitted("a", 50);
        rig.jump(2 * DAY);
        recover(rig, other);
        assert_eq!(server.run::<u64>(&["DBSIZE"]), 0);
    });
}

#[test]
fn a_log_is_written_back_with_its_times() {
    let server = Server::start();
    let options = options("sliding-window", json!({ "limit": 10, "windowMs": 100_000 }));
    let [mut rig, mut other] = [(); 2].map(|()| Rig::new(Some(&server), options.clone()));
    rig.link = Link::Refused;
    rig.admitted("a", 6);
    rig.jump(20_000);
    rig.admitted("a", 3);
    recover(&mut rig, &mut other);
    other.jump(49_999);
    assert_eq!(other.remaining("a"), 1);
    other.jump(1);
    assert_eq!(other.remaining("a"), 7);
}

#[test]
fn a_write_back_that_fails_is_tried_again() {
    with_two_processes(|_, rig, other| {
        rig.link = Link::Refused;
        rig.admitted("a", 30);
        rig.link = Link::Silent;
        rig.pass(30_000);
        let probe = rig.unanswered.remove(0);
        let reply = rig.execute(&probe).unwrap();
        rig.engine.reply(probe.id, Ok(&reply), rig.now);
        rig.pass(600);
        recover(rig, other);
        assert_eq!(other.remaining("a"), 70);
    });
}

#[test]
fn closing_after_a_brief_failure_writes_back_first() {
    with_two_processes(|_, rig, other| {
        rig.link = Link::Refused;
        rig.admitted("a", 3);
        rig.link = Link::Up;
        rig.engine.close();
        assert!(!rig.engine.is_finished());
        rig.pump();
        assert_eq!((rig.engine.is_finished(), other.remaining("a")), (true, 97));
    });
}
