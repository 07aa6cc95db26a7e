//! What a limiter has done so far.

use serde::Serialize;
use serde_json::Value;

use crate::config::input::Casing;
use crate::config::settings::CUSTOM;
use crate::decision::Source;
use crate::event::Circuit;
use crate::shared::Shared;

const LATENCY_BOUNDS_MS: [f64; 12] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 1000.0];
const BATCH_BOUNDS: [f64; 8] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0];

/// A limiter's counters since it was built. Nothing here names an identifier.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The limiter's name.
    pub name: String,
    /// Checks, for each combination that has occurred. Tier objects count under `custom`.
    pub decisions: Vec<DecisionCount>,
    /// Operations that got an error because Redis was unavailable or too many were waiting.
    pub refused: u64,
    /// The circuit breaker. In a Cluster, that of the shard that is worst off.
    pub circuit: Circuit,
    /// Traffic to Redis.
    pub redis: RedisStats,
    /// Operations now waiting for Redis.
    pub waiting: usize,
    /// Identifiers held in this process.
    pub local_keys: usize,
    /// Identifiers dropped from this process while they still had usage.
    pub evicted_keys: u64,
}

/// How many checks ended one way.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DecisionCount {
    /// The tier's name.
    pub tier: String,
    /// `"allowed"` or `"denied"`.
    pub outcome: &'static str,
    /// Who decided.
    pub source: Source,
    /// How many.
    pub count: u64,
}

/// Traffic to Redis.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RedisStats {
    /// Script calls sent, probes included.
    pub calls: u64,
    /// Calls, or single keys within them, that failed.
    pub errors: u64,
    /// The round trip of each answered batch.
    pub latency_ms: Histogram,
    /// The operations in each answered batch.
    pub batch_size: Histogram,
}

/// A distribution.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Histogram {
    /// How many values there were.
    pub count: u64,
    /// Their sum.
    pub sum: f64,
    /// Upper bounds, each with the number of values at or below it.
    pub buckets: Vec<(f64, u64)>,
}

impl Histogram {
    fn new(bounds: &[f64]) -> Self {
        Self { count: 0, sum: 0.0, buckets: bounds.iter().map(|&bound| (bound, 0)).collect() }
    }

    fn observe(&mut self, value: f64) {
        self.count += 1;
        self.sum += value;
        self.buckets.iter_mut().for_each(|(bound, count)| *count += u64::from(value <= *bound));
    }
}

/// The engine's share of the counting. Local decisions are counted by the store.
pub(crate) struct Counts {
    /// For each tier, then Redis or the cache, then denied or allowed.
    decisions: Vec<[[u64; 2]; 2]>,
    pub refused: u64,
    pub redis: RedisStats,
}

impl Counts {
    pub fn new(shared: &Shared) -> Self {
        let (latency_ms, batch_size) = (Histogram::new(&LATENCY_BOUNDS_MS), Histogram::new(&BATCH_BOUNDS));
        Self {
            decisions: vec![Default::default(); shared.settings.tiers.len() + 1],
            refused: 0,
            redis: RedisStats { calls: 0, errors: 0, latency_ms, batch_size },
        }
    }

    #[inline]
    pub fn decided(&mut self, row: usize, source: Source, allowed: bool) {
        self.decisions[row][usize::from(source == Source::Cache)][usize::from(allowed)] += 1;
    }

    pub fn answered(&mut self, operations: usize, latency_us: u64) {
        self.redis.latency_ms.observe(latency_us as f64 / 1000.0);
        self.redis.batch_size.observe(operations as f64);
    }
}

impl Stats {
    pub(crate) fn collect(shared: &Shared, counts: &Counts, circuit: Circuit, waiting: usize) -> Self {
        let local_source = if shared.is_memory() { Source::Memory } else { Source::Fallback };
        let labels = shared.tier_names().chain([CUSTOM]);
        let local = shared.ledger.tally(counts.decisions.len());
        let mut decisions = Vec::new();
        for ((tier, [redis, cache]), local) in labels.zip(&counts.decisions).zip(&local) {
            for (source, pair) in [(Source::Redis, redis), (Source::Cache, cache), (local_source, local)] {
                for (outcome, count) in [("allowed", pair[1]), ("denied", pair[0])] {
                    if count > 0 {
                        decisions.push(DecisionCount { tier: tier.into(), outcome, source, count });
                    }
                }
            }
        }
        Self {
            name: shared.settings.name.clone(),
            decisions,
            refused: counts.refused,
            circuit,
            redis: counts.redis.clone(),
            waiting,
            local_keys: shared.ledger.len(),
            evicted_keys: shared.ledger.evictions(),
        }
    }
}

impl Shared {
    /// Stats or a circuit as JSON, with keys spelt for the caller's language.
    pub fn to_json(&self, value: &impl Serialize) -> String {
        serde_json::to_value(value).map(|value| respell(value, self.casing())).unwrap_or_default().to_string()
    }
}

fn respell(value: Value, casing: Casing) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (casing.spell(&key).into_string(), respell(value, casing)))
            .collect(),
        Value::Array(items) => items.into_iter().map(|item| respell(item, casing)).collect(),
        other => other,
    }
}
