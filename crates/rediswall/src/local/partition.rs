//! One lock's worth of accounts, and which of them go when space runs out.

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::account::Account;
use crate::id::Id;
use crate::strategy::Meter;

const SMALL: usize = 192;

/// The fields that every check writes come first, so that they share a cache line with the lock.
#[repr(C)]
pub(super) struct Partition<M> {
    /// Denied and allowed checks for each tier, counted here because the lock is already held.
    pub tally: SmallVec<[[u64; 2]; 2]>,
    /// The epoch for the next counter.
    pub epoch: u32,
    /// Dense, since a table with the accounts in it would be up to half holes.
    pub accounts: Vec<(Id, Account<M>)>,
    /// Positions in `accounts`.
    index: HashTable<u16>,
    /// The size at which expired accounts are next cleared out.
    purge_at: usize,
}

impl<M: Meter> Partition<M> {
    pub fn new() -> Self {
        Self {
            accounts: Vec::new(),
            index: HashTable::new(),
            tally: SmallVec::new(),
            epoch: fastrand::u32(..),
            purge_at: 0,
        }
    }

    #[inline(always)]
    pub fn position(&self, hash: u64, id: &Id) -> Option<usize> {
        self.index
            .iter_hash(hash)
            .map(|&it| usize::from(it))
            .find(|&position| self.accounts[position].0 == *id)
    }

    /// Adds an account that it does not have, after [`make_room`](Self::make_room).
    pub fn push(&mut self, id: Id, account: Account<M>, hasher: &ahash::RandomState) {
        self.accounts.push((id, account));
        // If others have gone, the index is empty and is now made again.
        let hash_at = |&position: &u16| hasher.hash_one(&self.accounts[usize::from(position)].0);
        for position in self.index.len() as u16..self.accounts.len() as u16 {
            self.index.insert_unique(hash_at(&position), position, hash_at);
        }
    }

    #[inline(always)]
    pub fn count(&mut self, row: usize, allowed: bool) {
        if row >= self.tally.len() {
            self.tally.resize(row + 1, [0; 2]);
        }
        self.tally[row][usize::from(allowed)] += 1;
    }

    /// Prepares for one more account, which must replace others if the store is `full`, or if this
    /// partition has reached its `capacity`. Returns how many evicted accounts still had usage. Nothing can
    /// be found until that account is pushed.
    ///
    /// A scan comes only after the partition has grown or turned over by a fixed share, so its cost per
    /// account is constant.
    pub fn make_room(&mut self, full: bool, capacity: usize, now: u64) -> usize {
        let before = self.accounts.len();
        let full = full || before >= capacity;
        if !full && before < self.purge_at {
            return 0;
        }
        self.accounts.retain(|(_, account)| account.matters(now));
        let len = self.accounts.len();
        self.purge_at = len + len / 8 + 4;
        if len >= SMALL {
            // All at once: growing in steps would leave the heap a third holes, and pages cost nothing
            // until they are touched.
            self.accounts.reserve_exact(capacity - len);
        } else if len < SMALL / 4 && self.accounts.capacity() > SMALL {
            self.accounts.shrink_to(SMALL);
            self.index = HashTable::new();
        }
        let wanted = if full { before.div_ceil(32).saturating_sub(before - len) } else { 0 };
        if wanted > 0 || len < before {
            self.index.clear();
        }
        if wanted > 0 { self.evict(wanted, now) } else { 0 }
    }

    fn evict(&mut self, count: usize, now: u64) -> usize {
        let mut ranked: Vec<_> = self
            .accounts
            .iter()
            .map(|(_, account)| worth(account, now))
            .zip(0..self.accounts.len())
            .collect();
        ranked.select_nth_unstable(count - 1);
        ranked.truncate(count);
        // From the back, so that each removal leaves the other indices as they were.
        ranked.sort_unstable_by_key(|&(_, index)| std::cmp::Reverse(index));
        for &(_, index) in &ranked {
            self.accounts.swap_remove(index);
        }
        ranked.iter().filter(|((exhausted, _, held, _), _)| *exhausted || *held > 0).count()
    }
}

/// The lowest goes first: the least used, and exhausted clients last.
fn worth<M: Meter>(account: &Account<M>, now: u64) -> (bool, bool, u64, u64) {
    let (mut exhausted, mut held, mut expires) = (account.blocked_until > now || account.owes_reset, 0, 0);
    for counter in &account.counters {
        exhausted |= counter.owes_reset || counter.meter.room(&counter.rule, 1, now) < 1;
        held = held.max(counter.meter.held(&counter.rule, now));
        expires = expires.max(counter.meter.expires_at(counter.rule.window));
    }
    // Where one request exhausts a client, a spray ties with everyone. Then the newest goes first.
    let age = if exhausted { u64::MAX - expires } else { expires };
    (exhausted, exhausted && (account.denials > 0 || account.blocked_until > now), held, age)
}
