//! Sending reviews, and reading what they cost a server.

use std::net::SocketAddr;
use std::ops::AddAssign;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::ROUNDS;
use crate::baseline::PATH;
use crate::sandbox::{DEADLINE, Http, Process, SERVICE_HOST, Sandbox, authority, runtime};

/// What some requests took: the server's CPU time, and time on the clock.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub requests: u32,
    pub cpu: Duration,
    pub wall: Duration,
}

impl Cost {
    pub fn of(server: &Process, requests: usize, work: impl FnOnce()) -> Self {
        Self::of_pid(server.pid(), requests, work)
    }

    pub fn of_pid(pid: u32, requests: usize, work: impl FnOnce()) -> Self {
        let (before, start) = (cpu_time(pid), Instant::now());
        work();
        Self { requests: requests as u32, wall: start.elapsed(), cpu: cpu_time(pid) - before }
    }

    pub fn cpu_each(self) -> Duration {
        self.cpu / self.requests
    }

    pub fn wall_each(self) -> Duration {
        self.wall / self.requests
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.cpu += other.cpu;
        self.wall += other.wall;
    }
}

/// User and system time of all threads.
fn cpu_time(pid: u32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    let ticks: u64 = fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum();
    Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32
}

/// Waits up to a minute for two seconds in which Holdfast is all but idle and the API server nearly so.
pub fn settle(sandbox: &Sandbox) {
    let window = Duration::from_secs(2);
    let times = || [sandbox.replica().pid(), sandbox.api_server_pid()].map(cpu_time);
    let at_rest = (0..30).any(|_| {
        let before = times();
        std::thread::sleep(window);
        let after = times();
        after[0] - before[0] <= window / 50 && after[1] - before[1] <= window / 4
    });
    if !at_rest {
        eprintln!("  the sandbox has not come to rest, so the next figure includes background work");
    }
}

/// Sends each server `count` reviews per round over keep-alive connections, after a round that is not counted.
pub fn compare<const N: usize>(
    sandbox: &Sandbox,
    servers: [(&Process, SocketAddr); N],
    review: &Bytes,
    count: usize,
    connections: usize,
) -> [Cost; N] {
    let bundle = sandbox.ca_bundle();
    let clients = servers.map(|(_, address)| Http::tls(address, SERVICE_HOST, authority::trusting(&bundle)));
    let each = count.div_ceil(connections);
    clients.iter().for_each(|client| send(client, review, each.div_ceil(10), connections));

    let mut costs = [Cost::default(); N];
    for _ in 0..ROUNDS {
        for (((process, _), client), cost) in servers.iter().zip(&clients).zip(&mut costs) {
            *cost += Cost::of(process, each * connections, || send(client, review, each, connections));
        }
    }
    costs
}

fn send(client: &Http, review: &Bytes, each: usize, connections: usize) {
    let sender = || async {
        for _ in 0..each {
            let headers = [("content-type", "application/json")];
            let reply = client.exchange(DEADLINE, "POST", PATH, &headers, review.clone()).await;
            assert!(reply.body["response"]["allowed"] == true, "the review was not allowed: {reply}");
        }
    };
    runtime().block_on(futures::future::join_all((0..connections).map(|_| sender())));
}
