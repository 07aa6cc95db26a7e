//! Sends the engine's calls, connecting and reconnecting as needed.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_ok};
use parking_lot::Mutex;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster_async::ClusterConnection;
use redis::{AsyncConnectionConfig, Cmd, RedisError, RedisResult, Value};

use super::url::{Server, Target};
use crate::engine::{Call, Failure};
use crate::shared::Shared;
use crate::strategy::Script;

/// The engine gives up on calls much sooner. This only ends the tasks that carry them.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// One connection, from the attempt to make it onwards.
struct Line {
    connection: futures_util::future::Shared<BoxFuture<'static, RedisResult<Connection>>>,
    unanswered: AtomicUsize,
}

/// A connection that is made on first use and replaced when it fails.
pub struct Link {
    target: Target,
    script: &'static Script,
    patience: Duration,
    line: Mutex<Option<Arc<Line>>>,
}

impl Link {
    pub fn new(target: &Target, shared: &Shared) -> Arc<Self> {
        let patience = LEAST_PATIENCE.max(Duration::from_millis(shared.settings.timeout_ms * 10));
        Arc::new(Self { target: target.clone(), script: shared.script(), patience, line: Mutex::new(None) })
    }

    /// Must be polled within a tokio runtime. Calls reach Redis in the order of their first poll.
    pub async fn send(self: Arc<Self>, call: Call) -> (u64, Result<Vec<u8>, Failure>) {
        let line = self.line(call.is_probe);
        let was_up = matches!(line.connection.peek(), Some(Ok(_)));
        line.unanswered.fetch_add(1, Relaxed);
        let exchange = tokio::time::timeout(self.patience, line.exchange(self.command(&call))).await;
        let error = match exchange.unwrap_or_else(|elapsed| Err(std::io::Error::from(elapsed).into())) {
            Ok(reply) => return (call.id, Ok(reply)),
            Err(error) => error,
        };
        // A Cluster connection mends itself, one node at a time.
        let mends_itself = matches!(line.connection.peek(), Some(Ok(Connection::Cluster(_))));
        // After READONLY, a new connection asks the sentinels, or the DNS, for the primary again.
        if !mends_itself && !matches!(error.code(), Some("NOSCRIPT" | "CROSSSLOT" | "OOM")) {
            self.line.lock().take_if(|current| Arc::ptr_eq(current, &line));
            if was_up && error.is_connection_dropped() {
                return (call.id, Err(Failure::Stale));
            }
        }
        (call.id, Err(Failure::Error(self.describe(&error))))
    }

    fn line(&self, is_probe: bool) -> Arc<Line> {
        let mut current = self.line.lock();
        // A link that was cut without a word would stay silent for minutes.
        let is_silent = |line: &mut Arc<Line>| {
            matches!(line.connection.peek(), Some(Ok(Connection::Single(_))))
                && line.unanswered.load(Relaxed) > 0
        };
        current.take_if(|line| is_probe && is_silent(line));
        let connect = || connect(self.target.clone()).boxed().shared();
        current.get_or_insert_with(|| Arc::new(Line { connection: connect(), unanswered: 0.into() })).clone()
    }

    fn command(&self, call: &Call) -> Cmd {
        let keys = || call.keys.as_bytes().split(|&byte| byte == b'\n');
        let count = keys().count();
        let mut command = Cmd::with_capacity(count + 4, call.keys.len() + call.argument.len() + 64);
        match call.needs_source {
            true => command.arg("EVAL").arg(&self.script.source),
            false => command.arg("EVALSHA").arg(&self.script.sha),
        };
        keys().fold(command.arg(count), Cmd::arg).arg(&call.argument);
        command
    }

    /// The error in Redis's own words where it has them, which is how other clients report it.
    fn describe(&self, error: &RedisError) -> String {
        let text = match (error.code(), error.detail()) {
            (Some(code), Some(detail)) => format!("{code} {detail}"),
            _ => error.to_string(),
        };
        self.target.passwords.iter().fold(text, |text, password| {
            match text.contains(&format!("'{password}'")) {
                true => text.replace(password, "***"),
                false => text,
            }
        })
    }
}

impl Line {
    async fn exchange(&self, command: Cmd) -> RedisResult<Vec<u8>> {
        let value = match self.connection.clone().await? {
            Connection::Single(mut connection) => connection.req_packed_command(&command).await?,
            Connection::Cluster(connection) => ask_cluster(connection, command).await?,
        };
        self.unanswered.fetch_sub(1, Relaxed);
        match value.extract_error()? {
            Value::BulkString(reply) => Ok(reply),
            _ => Ok(Vec::new()),
        }
    }
}

/// While a slot migrates, its new owner runs a command only right after ASKING. The client sends the two
/// separately, so on a busy connection others come between them until it runs out of retries. Nothing has run
/// by then, and a pipeline, which it redirects as a whole, keeps them together.
async fn ask_cluster(mut connection: ClusterConnection, command: Cmd) -> RedisResult<Value> {
    match connection.req_packed_command(&command).await {
        Err(error) if matches!(error.code(), Some("MOVED" | "ASK")) => {
            let mut pair = redis::pipe();
            pair.cmd("ASKING").add_command(command);
            Ok(connection.req_packed_commands(&pair, 0, 2).await?.pop().unwrap_or(Value::Nil))
        }
        result => result,
    }
}

async fn connect(Target { server, tls, .. }: Target) -> RedisResult<Connection> {
    if tls {
        // This fails only if the application has installed a provider of its own, which is then used.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    let config =
        AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(Some(LEAST_PATIENCE));
    match server {
        Server::Single(client) => {
            client.get_multiplexed_async_connection_with_config(&config).await.map(Connection::Single)
        }
        Server::Cluster(client) => client.get_async_connection().await.map(Connection::Cluster),
        Server::Sentinel(sentinels) => {
            // All at once, so that a frozen sentinel delays nothing.
            let ask = |index| {
                let client = sentinels.client(index);
                async { client?.async_get_client().await }.boxed()
            };
            let (primary, _) = select_ok((0..sentinels.len()).map(ask)).await?;
            primary.get_multiplexed_async_connection_with_config(&config).await.map(Connection::Single)
        }
    }
}
