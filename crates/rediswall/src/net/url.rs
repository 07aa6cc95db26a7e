//! Redis URLs. Messages from here never repeat any part of one, since it may hold a password.

use std::collections::HashMap;

use redis::cluster::ClusterClient;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    Client, ClientTlsConfig, ConnectionInfo, IntoConnectionInfo, RedisError, TlsCertificates, TlsMode,
};
use url::Url;

const SCHEMES: &str = "redis://, rediss://, unix://, redis+cluster://, rediss+cluster://, redis+sentinel:// or \
                       rediss+sentinel://, or be memory://";
const TLS_PARAMETERS: [&str; 3] = ["ca", "cert", "key"];
const SENTINEL_PARAMETERS: [&str; 2] = ["sentinel_username", "sentinel_password"];

/// Where a URL points.
#[derive(Clone)]
pub struct Target {
    pub(super) server: Server,
    pub(super) tls: bool,
    /// To be struck from any error that a server sends.
    pub(super) passwords: Vec<String>,
}

#[derive(Clone)]
pub(super) enum Server {
    Single(Client),
    Cluster(Box<ClusterClient>),
    Sentinel(Sentinels),
}

#[derive(Clone)]
pub(super) struct Sentinels {
    /// Their addresses, each with the credentials and database for the primary.
    nodes: Vec<ConnectionInfo>,
    service: String,
    certificates: Option<TlsCertificates>,
    tls: bool,
    username: Option<String>,
    password: Option<String>,
}

fn invalid(reason: impl std::fmt::Display) -> String {
    format!("redis must be a valid URL such as redis://user:password@host:6379/0: {reason}")
}

impl Target {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("", ""));
        let (transport, kind) = scheme.split_once('+').unwrap_or((scheme, ""));
        let tls = transport == "rediss";
        if !matches!((transport, kind), ("redis" | "rediss", "" | "cluster" | "sentinel") | ("unix", "")) {
            return Err(invalid(format_args!("it must start with {SCHEMES}")));
        }
        // The URL standard has no list of hosts, so each host is parsed as a URL of its own.
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let parse = |host| Url::parse(&format!("{transport}://{credentials}{host}{tail}"));
        let urls: Result<Vec<_>, _> = hosts.split(',').map(parse).collect();
        let mut urls =
            urls.map_err(|error| invalid(format_args!("{error} (a password must be percent-encoded)")))?;
        if kind.is_empty() && urls.len() > 1 {
            return Err(invalid("only redis+cluster:// and redis+sentinel:// take several hosts"));
        }
        if urls[0].fragment().is_some() {
            return Err(invalid("it has a # (a password must be percent-encoded)"));
        }

        let mut query: HashMap<String, String> = urls[0].query_pairs().into_owned().collect();
        let known = [
            if tls { &TLS_PARAMETERS[..] } else { &[] },
            if kind == "sentinel" { &SENTINEL_PARAMETERS } else { &[] },
            if transport == "unix" { &["db", "user", "pass"] } else { &[] },
        ]
        .concat();
        if query.keys().any(|name| !known.contains(&name.as_str())) {
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(invalid(format_args!("it has an unknown parameter; {scheme}:// takes {known}")));
        }

        let mut service = String::new();
        if kind == "sentinel" {
            let path = urls[0].path().trim_start_matches('/').to_owned();
            let (name, database) = path.split_once('/').unwrap_or((&path, ""));
            service = percent_encoding::percent_decode_str(name).decode_utf8_lossy().into();
            if service.is_empty() {
                return Err(invalid("it needs a service name, as in redis+sentinel://host:26379/mymaster"));
            }
            for url in &mut urls {
                url.set_path(database);
                let _ = url.set_port(url.port().or(Some(26379)));
            }
        }
        let nodes: Result<Vec<_>, _> = urls.into_iter().map(Url::into_connection_info).collect();
        // Twemproxy hangs up on the CLIENT SETINFO that would otherwise open each connection.
        let quiet = |node: ConnectionInfo| {
            let settings = node.redis_settings().clone().set_skip_set_lib_name();
            node.set_tcp_settings(tcp()).set_redis_settings(settings)
        };
        let nodes: Vec<_> = nodes.map_err(refused)?.into_iter().map(quiet).collect();
        if nodes[0].redis_settings().db() < 0 {
            return Err(invalid("Invalid database number"));
        }
        let passwords =
            [nodes[0].redis_settings().password(), query.get("sentinel_password").map(String::as_str)];
        let passwords =
            passwords.into_iter().flatten().filter(|it| !it.is_empty()).map(String::from).collect();

        let certificates = certificates(&query)?;
        let server = match (kind, certificates) {
            ("cluster", certificates) => {
                // The engine decides what to send again, and when to give up.
                let builder = ClusterClient::builder(nodes)
                    .tcp_settings(tcp())
                    .retries(3)
                    .min_retry_wait(1)
                    .max_retry_wait(50);
                certificates
                    .into_iter()
                    .fold(builder, |builder, it| builder.certs(it))
                    .build()
                    .map(|it| Server::Cluster(it.into()))
            }
            ("sentinel", certificates) => {
                let [username, password] = SENTINEL_PARAMETERS.map(|name| query.remove(name));
                let sentinels = Sentinels { nodes, service, certificates, tls, username, password };
                sentinels.client(0).map(|_| Server::Sentinel(sentinels))
            }
            (_, Some(certificates)) => {
                Client::build_with_tls(nodes[0].clone(), certificates).map(Server::Single)
            }
            (_, None) => Client::open(nodes[0].clone()).map(Server::Single),
        };
        Ok(Self { server: server.map_err(refused)?, tls, passwords })
    }

    pub(crate) fn is_cluster(&self) -> bool {
        matches!(self.server, Server::Cluster(_))
    }
}

fn refused(error: RedisError) -> String {
    invalid(error.to_string().split(" - ").next().unwrap_or_default())
}

fn certificates(query: &HashMap<String, String>) -> Result<Option<TlsCertificates>, String> {
    let [ca, cert, key] = TLS_PARAMETERS.map(|name| {
        let read = query.get(name).map(std::fs::read).transpose();
        read.map_err(|error| {
            invalid(format_args!("the file in its {name} parameter cannot be read ({})", error.kind()))
        })
    });
    let client_tls = match (cert?, key?) {
        (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig { client_cert, client_key }),
        (None, None) => None,
        _ => return Err(invalid("its cert and key parameters go together")),
    };
    let root_cert = ca?;
    Ok((client_tls.is_some() || root_cert.is_some()).then_some(TlsCertificates { client_tls, root_cert }))
}

impl Sentinels {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// A client that asks one of the sentinels.
    pub fn client(&self, index: usize) -> Result<SentinelClient, RedisError> {
        let (node, settings) = (&self.nodes[index], self.nodes[index].redis_settings());
        let mut builder =
            SentinelClientBuilder::new([node.addr().clone()], &self.service, SentinelServerType::Master)?
                .set_client_to_redis_tcp_settings(tcp())
                .set_client_to_redis_db(settings.db());
        if self.tls {
            builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        if let Some(certificates) = &self.certificates {
            builder = builder.set_client_to_redis_certificates(certificates.clone());
            builder = builder.set_client_to_sentinel_certificates(certificates.clone());
        }
        builder = settings
            .username()
            .into_iter()
            .fold(builder, SentinelClientBuilder::set_client_to_redis_username);
        builder = settings
            .password()
            .into_iter()
            .fold(builder, SentinelClientBuilder::set_client_to_redis_password);
        builder = self.username.iter().fold(builder, SentinelClientBuilder::set_client_to_sentinel_username);
        self.password.iter().fold(builder, SentinelClientBuilder::set_client_to_sentinel_password).build()
    }
}

/// Without this the kernel holds each batch back until the one before it has been acknowledged.
fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}
