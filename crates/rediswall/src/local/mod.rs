//! Counters in this process: all there is for `memory://`, and otherwise a copy of what Redis last
//! said, which takes over when Redis fails.

mod account;
mod mirror;
mod partition;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::{Mutex, MutexGuard};

use self::account::Account;
pub(crate) use self::account::{Admission, Ruling, Turn};
pub(crate) use self::mirror::{CounterDebt, Debt, Freshness};
use self::partition::Partition;
use crate::config::policy::Policy;
use crate::id::Id;
use crate::strategy::Meter;

/// Growth and eviction handle one partition at a time, so this bounds the pause that a check can meet.
const PARTITION_SIZE: usize = 4096;

/// What a reply showed of an identifier, besides the decisions.
pub(crate) struct Seen {
    /// Denials in a row.
    pub denials: u16,
    /// This process knows of usage that Redis may lack.
    pub stale: bool,
}

/// A [`Store`] of any strategy.
pub(crate) trait Ledger: Send + Sync {
    /// Admits a check that is owed to no Redis, if that is a plain matter. Otherwise it does nothing.
    fn admit(&self, id: &Id, policy: &Policy, cost: u64, now: u64) -> Option<Admission>;

    /// Carries out an operation here. The store picks the epoch.
    fn apply(&self, turn: &mut Turn<'_>, ruling: &mut Ruling);

    /// Repeats a step that Redis took `count` times, on the state that it replied with, and keeps the
    /// result. `None` if the reply is malformed.
    fn replay(
        &self,
        turn: &Turn<'_>,
        count: usize,
        reply: &mut &[u8],
        freshness: Freshness,
        rulings: &mut Vec<Ruling>,
    ) -> Option<Seen>;

    /// What Redis must be told about `id`, if it is stale.
    fn take_debt(&self, id: &Id, freshness: Freshness, now: u64) -> Option<Debt>;

    fn return_debt(&self, id: &Id, debt: &Debt, now: u64);

    /// The stale identifiers in one partition, and how many it holds in all. `None` past the last.
    fn stale_ids(&self, partition: usize, freshness: Freshness) -> Option<(Vec<Id>, usize)>;

    fn len(&self) -> usize;

    /// How many accounts have been evicted while they still had usage.
    fn evictions(&self) -> u64;

    /// Denied and allowed checks for each of `rows` tiers.
    fn tally(&self, rows: usize) -> Vec<[u64; 2]>;
}

/// Padded so that two threads in neighbouring partitions do not share a cache line.
#[repr(align(64))]
struct Padded<T>(T);

pub(crate) struct Store<M> {
    partitions: Box<[Padded<Mutex<Partition<M>>>]>,
    hasher: ahash::RandomState,
    max_keys: usize,
    /// The most that one partition holds: its share, and six standard deviations more.
    capacity: usize,
    len: Padded<AtomicUsize>,
    evictions: AtomicU64,
}

impl<M: Meter> Store<M> {
    pub fn new(max_keys: usize) -> Self {
        let hasher = ahash::RandomState::new();
        let count = max_keys.div_ceil(PARTITION_SIZE).next_power_of_two();
        Self {
            partitions: (0..count).map(|_| Padded(Mutex::new(Partition::new()))).collect(),
            hasher,
            max_keys,
            capacity: max_keys / count + 6 * (max_keys / count).isqrt(),
            len: Padded(AtomicUsize::new(0)),
            evictions: AtomicU64::new(0),
        }
    }

    /// Locks the partition of `id`, and finds its account there.
    #[inline(always)]
    fn find(&self, id: &Id) -> (MutexGuard<'_, Partition<M>>, Option<usize>) {
        let hash = self.hasher.hash_one(id);
        // The table uses the hash's lowest and highest bits.
        let partition = self.partitions[(hash >> 32) as usize & (self.partitions.len() - 1)].0.lock();
        let index = partition.position(hash, id);
        (partition, index)
    }

    fn insert(&self, partition: &mut Partition<M>, id: &Id, account: Account<M>, now: u64) {
        if !account.matters(now) {
            return;
        }
        let full = self.len.0.fetch_add(1, Relaxed) >= self.max_keys;
        let before = partition.accounts.len();
        let evicted = partition.make_room(full, self.capacity, now);
        if partition.accounts.len() < before {
            self.len.0.fetch_sub(before - partition.accounts.len(), Relaxed);
            self.evictions.fetch_add(evicted as u64, Relaxed);
        }
        partition.push(id.clone(), account, &self.hasher);
    }

    /// Runs `change` on the account of `id`, which is kept only if something comes of it.
    #[inline]
    fn update<T>(
        &self,
        (partition, index): (&mut Partition<M>, Option<usize>),
        turn: &Turn<'_>,
        synced: u32,
        change: impl FnOnce(&mut Account<M>) -> T,
    ) -> T {
        let mut fresh = None;
        let result = change(match index {
            Some(index) => &mut partition.accounts[index].1,
            None => fresh.insert(Account::new(synced)),
        });
        if let Some(account) = fresh {
            self.insert(partition, &turn.op.id, account, turn.now);
        }
        result
    }
}

impl<M: Meter> Ledger for Store<M> {
    fn admit(&self, id: &Id, policy: &Policy, cost: u64, now: u64) -> Option<Admission> {
        let (mut partition, index) = self.find(id);
        let account = &mut partition.accounts[index?].1;
        let admission = account.admit_plainly(policy, cost, now)?;
        account.denials = 0;
        partition.count(policy.row, true);
        Some(admission)
    }

    fn apply(&self, turn: &mut Turn<'_>, ruling: &mut Ruling) {
        let (mut partition, index) = self.find(&turn.op.id);
        partition.epoch = partition.epoch.wrapping_add(1);
        turn.epoch = partition.epoch;
        self.update((&mut partition, index), turn, 0, |account| {
            if turn.owed {
                account.synced = 0;
            }
            account.apply(turn, ruling);
            if turn.op.is_check() {
                account.count_denial(ruling);
            }
        });
        if turn.op.is_check() {
            partition.count(turn.policy.row, ruling.verdict.allowed);
        }
    }

    fn replay(
        &self,
        turn: &Turn<'_>,
        count: usize,
        reply: &mut &[u8],
        freshness: Freshness,
        rulings: &mut Vec<Ruling>,
    ) -> Option<Seen> {
        let mut seen = Account::<M>::decode(reply, turn.policy)?;
        rulings.clear();
        rulings.resize_with(count, Ruling::default);
        // Only queries reply with the state that they found. The rest reply with the state they left.
        if turn.op.is_query() {
            rulings.iter_mut().for_each(|ruling| seen.apply(turn, ruling));
        }

        let (mut partition, index) = self.find(&turn.op.id);
        Some(self.update((&mut partition, index), turn, freshness.current, |account| {
            let stale = account.synced < freshness.failed_in;
            if stale {
                account.follow(turn, rulings.iter().filter(|ruling| !ruling.marks.is_empty()).count());
            } else {
                account.absorb(seen, turn);
            }
            rulings.iter().filter(|_| turn.op.is_check()).for_each(|ruling| account.count_denial(ruling));
            Seen { denials: account.denials, stale }
        }))
    }

    fn take_debt(&self, id: &Id, freshness: Freshness, now: u64) -> Option<Debt> {
        let (mut partition, index) = self.find(id);
        let account = Some(&mut partition.accounts[index?].1).filter(|it| it.synced < freshness.failed_in)?;
        account.synced = freshness.current;
        account.take_debt(now)
    }

    fn return_debt(&self, id: &Id, debt: &Debt, now: u64) {
        match self.find(id) {
            (mut partition, Some(index)) => partition.accounts[index].1.return_debt(debt, now),
            (mut partition, None) => {
                let mut account = Account::new(0);
                account.return_debt(debt, now);
                self.insert(&mut partition, id, account, now);
            }
        }
    }

    fn stale_ids(&self, partition: usize, freshness: Freshness) -> Option<(Vec<Id>, usize)> {
        let partition = self.partitions.get(partition)?.0.lock();
        let stale = partition.accounts.iter().filter(|(_, account)| account.synced < freshness.failed_in);
        Some((stale.map(|(id, _)| id.clone()).collect(), partition.accounts.len()))
    }

    fn len(&self) -> usize {
        self.len.0.load(Relaxed)
    }

    fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    fn tally(&self, rows: usize) -> Vec<[u64; 2]> {
        let mut sums = vec![[0; 2]; rows];
        for partition in &self.partitions {
            for (sum, [denied, allowed]) in sums.iter_mut().zip(&partition.0.lock().tally) {
                *sum = [sum[0] + denied, sum[1] + allowed];
            }
        }
        sums
    }
}
