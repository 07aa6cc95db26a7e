//! A real redis-server for one test.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub struct Server {
    process: Child,
    pub port: u16,
}

impl Server {
    pub fn start() -> Self {
        loop {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            if let Some(server) = Self::start_on(port) {
                return server;
            }
        }
    }

    /// `None` if something else has taken the port.
    pub fn start_on(port: u16) -> Option<Self> {
        let process = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()))
            .args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()])
            .current_dir(std::env::temp_dir())
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server should be on the PATH; `make test` installs it");
        let mut server = Self { process, port };
        while server.process.try_wait().unwrap().is_none() {
            let pid = format!("process_id:{}\r", server.process.id());
            let info = redis::Client::open(server.url())
                .unwrap()
                .get_connection_with_timeout(Duration::from_secs(1));
            if info
                .and_then(|mut it| redis::cmd("INFO").query::<String>(&mut it))
                .is_ok_and(|it| it.contains(&pid))
            {
                return Some(server);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        None
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn run<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connect()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
