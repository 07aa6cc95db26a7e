//! The native half of the npm package. It translates values and decides nothing; `npm/src/native.ts`
//! declares what it exports.

mod connection;
mod driver;
mod rows;
mod value;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use napi::bindgen_prelude::{ClassInstance, Float64Array, Function, Unknown};
use napi::{Env, JsString};
use napi_derive::napi;
use rediswall::bindings::{
    Backend, Client, Clock, Engine, Event, Failure, Gate, HEADER_NAMES, Id, Input, JSON, Link, Now, Op,
    Query, RealClock, Shared, Trail,
};
use rediswall::{DEFAULT_TIERS, Error, Source};

use crate::connection::Connection;
use crate::driver::Driver;
use crate::rows::Rows;
use crate::value::Js;

/// The status becomes the JavaScript error's `code`.
fn coded(error: Error) -> napi::Error<&'static str> {
    napi::Error::new(error.code(), error)
}

#[napi(object)]
pub struct DefaultTier {
    pub name: String,
    pub limit: f64,
    pub window_ms: f64,
}

#[napi(object)]
pub struct Constants {
    pub default_tiers: Vec<DefaultTier>,
    pub header_names: Vec<String>,
    pub sources: Vec<String>,
    pub json_type: String,
    pub never_fits: Vec<String>,
    pub closed: Vec<String>,
    pub not_a_receipt: Vec<String>,
}

#[napi(object)]
pub struct Notice {
    pub kind: String,
    pub message: String,
    /// A problem's code, or a circuit as JSON.
    pub detail: String,
}

#[napi(catch_unwind)]
pub fn constants() -> Constants {
    let describe = |error: Error| vec![error.code().into(), error.to_string()];
    let tier = |(name, limit, window): (&str, u64, std::time::Duration)| DefaultTier {
        name: name.into(),
        limit: limit as f64,
        window_ms: window.as_millis() as f64,
    };
    Constants {
        default_tiers: DEFAULT_TIERS.map(tier).into(),
        header_names: HEADER_NAMES.map(String::from).into(),
        sources: Source::ALL.map(|source| source.as_str().into()).into(),
        json_type: JSON.into(),
        never_fits: describe(Error::NeverFits),
        closed: describe(Error::Closed),
        not_a_receipt: describe(Shared::not_a_receipt()),
    }
}

#[napi(catch_unwind)]
pub fn identify_address(address: Unknown, ipv6_subnet: Unknown) -> napi::Result<String, &'static str> {
    Gate::identify_address(&Js(address), &Js(ipv6_subnet)).map_err(coded)
}

#[napi(catch_unwind)]
pub fn prometheus(cores: Vec<ClassInstance<Core>>) -> String {
    rediswall::prometheus(&cores.iter().map(|core| core.driver.borrow().engine.stats()).collect::<Vec<_>>())
}

/// One limiter. Reading an argument can run a getter that calls back in, so arguments are read before
/// the driver is borrowed.
#[napi]
pub struct Core {
    shared: Arc<Shared>,
    gate: Option<Arc<Gate>>,
    driver: Rc<RefCell<Driver>>,
}

#[napi]
impl Core {
    /// `cluster` is absent unless the `redis` option is a client that JavaScript can drive.
    #[napi(constructor, catch_unwind)]
    pub fn new(
        options: Unknown,
        cluster: Option<bool>,
        middleware: bool,
        rows: Float64Array,
        wake: Function<(), ()>,
    ) -> napi::Result<Self, &'static str> {
        let client = match cluster {
            Some(true) => Client::Cluster,
            Some(false) => Client::Single,
            None => Client::Unrecognised,
        };
        let (gate, shared) = match middleware {
            true => Gate::parse_with_limiter(&Js(options), client)
                .map(|(gate, shared)| (Some(Arc::new(gate)), shared)),
            false => Shared::parse(&Js(options), client).map(|shared| (None, shared)),
        }
        .map_err(coded)?;
        let connection = match shared.backend() {
            Backend::Url(target) => Some(Connection::new(Link::new(target, &shared), &wake)),
            _ => None,
        };
        let shared = Arc::new(shared);
        let driver = Driver {
            shared: shared.clone(),
            gate: gate.clone(),
            engine: Engine::new(shared.clone()),
            rows: Rows::new(rows),
            connection: connection.transpose().map_err(|error| napi::Error::new("CONNECTION", error))?,
            tickets: Default::default(),
        };
        Ok(Self { shared, gate, driver: Rc::new(RefCell::new(driver)) })
    }

    #[inline]
    fn submit(&self, op: Result<Op, Error>, trail: Option<Trail>) -> i32 {
        self.driver.borrow_mut().submit(op, trail)
    }

    /// A function of (id, tier?, cost?) for the query named. A method would have to find, check
    /// and borrow `this` on every call.
    #[napi(catch_unwind)]
    pub fn asker<'env>(&self, env: &'env Env, name: String) -> napi::Result<Function<'env, (), i32>> {
        let query = match name.as_str() {
            "peek" => Query::Peek,
            "charge" => Query::Charge,
            _ => Query::Check,
        };
        let (shared, driver) = (self.shared.clone(), self.driver.clone());
        env.create_function_from_closure(&name, move |call| {
            let argument = |index| (index < call.length()).then(|| call.get(index).ok().map(Js)).flatten();
            let id = Shared::id(&Js(call.get(0)?).shape());
            let op = id.and_then(|id| shared.query(query, id, argument(1).as_ref(), argument(2).as_ref()));
            Ok(driver.borrow_mut().submit(op, None))
        })
    }

    /// `chosen` is what the user's `identifierFn` gave.
    fn client(&self, chosen: Unknown, address: Unknown, forwarded_for: &str) -> Result<Id, Error> {
        match (Gate::chosen_id(&Js(chosen).shape())?, &self.gate) {
            (None, Some(gate)) => Ok(gate.address_id(&self.shared, &Js(address).string(), forwarded_for)),
            (id, _) => id.ok_or_else(Shared::not_a_receipt),
        }
    }

    /// A check for an HTTP request, which is answered with a reply.
    #[napi(catch_unwind)]
    pub fn admit(
        &self,
        chosen: Unknown,
        tier: Unknown,
        cost: Unknown,
        address: Unknown,
        forwarded_for: Unknown,
        trail: Unknown,
    ) -> i32 {
        let trail = Trail::from_numbers(Js(trail).numbers());
        let op = self.client(chosen, address, &Js(forwarded_for).string()).and_then(|id| {
            let mut op = self.shared.query(Query::Check, id, Some(&Js(tier)), Some(&Js(cost)))?;
            trail.discount(&self.shared, &mut op);
            Ok(op)
        });
        self.submit(op, Some(trail))
    }

    #[napi(catch_unwind)]
    pub fn refund(&self, chosen: Unknown, address: Unknown, receipt: Unknown) -> i32 {
        let op = self
            .client(chosen, address, "")
            .and_then(|id| self.shared.refund_receipt(id, Js(receipt).numbers()));
        self.submit(op, None)
    }

    #[napi(catch_unwind)]
    pub fn block(&self, id: Unknown, duration_ms: Unknown) -> i32 {
        self.submit(Shared::id(&Js(id).shape()).and_then(|id| self.shared.block(id, &Js(duration_ms))), None)
    }

    #[napi(catch_unwind)]
    pub fn reset(&self, id: Unknown, tier: Unknown) -> i32 {
        self.submit(Shared::id(&Js(id).shape()).and_then(|id| self.shared.reset(id, Some(&Js(tier)))), None)
    }

    /// Moves the engine on, and writes the rows that come of it.
    fn turn(&self, step: impl FnOnce(&mut Engine<driver::Waiter>, Now)) {
        let (mut driver, now) = (self.driver.borrow_mut(), RealClock.now());
        driver.receive(now);
        step(&mut driver.engine, now);
        driver.write_rows(now);
    }

    #[napi(catch_unwind)]
    pub fn flush(&self) {
        self.turn(Engine::flush);
    }

    #[napi(catch_unwind)]
    pub fn tick(&self) {
        self.turn(Engine::tick);
    }

    #[napi(catch_unwind)]
    pub fn reply(&self, id: f64, reply: &[u8]) {
        self.turn(|engine, now| engine.reply(id as u64, Ok(reply), now));
    }

    #[napi(catch_unwind)]
    pub fn fail(&self, id: f64, message: String) {
        self.turn(|engine, now| engine.reply(id as u64, Err(Failure::Error(message)), now));
    }

    #[napi(catch_unwind)]
    pub fn close(&self) {
        self.turn(|engine, now| {
            engine.close();
            engine.flush(now);
        });
    }

    #[napi(catch_unwind)]
    pub fn reconnected(&self) {
        self.driver.borrow_mut().engine.reconnected();
    }

    #[napi(catch_unwind)]
    pub fn take_text<'env>(&self, env: &'env Env) -> napi::Result<JsString<'env>> {
        env.create_string(&self.driver.borrow().rows.text)
    }

    #[napi(catch_unwind)]
    pub fn take_events(&self) -> Vec<Notice> {
        let notice = |event: Event| {
            let (kind, detail) = match &event {
                Event::CircuitOpen(circuit) => ("onCircuitOpen", self.shared.to_json(circuit)),
                Event::CircuitClose(circuit) => ("onCircuitClose", self.shared.to_json(circuit)),
                Event::Problem(problem) => ("problem", problem.code.into()),
                Event::Warning(_) => ("warning", String::new()),
            };
            Notice { kind: kind.into(), message: event.message().into(), detail }
        };
        self.shared.take_events().into_iter().map(notice).collect()
    }

    /// The script's source and its SHA-1.
    #[napi(catch_unwind)]
    pub fn script(&self) -> Vec<String> {
        let script = self.shared.script();
        vec![script.source, script.sha]
    }

    #[napi(catch_unwind)]
    pub fn tier_names(&self) -> Vec<String> {
        self.shared.tier_names().map(String::from).collect()
    }

    /// As JSON.
    #[napi(catch_unwind)]
    pub fn stats(&self) -> String {
        self.shared.to_json(&self.driver.borrow().engine.stats())
    }
}
