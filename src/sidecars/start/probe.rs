//! Runs a sidecar's probe until it passes.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::plan::{Action, Protocol, Test};
use super::progress::ProbeResult;
use super::sockets;
use crate::clients::cri::{Cri, Run, State};
use crate::clients::health;
use crate::host;
use crate::model::bucket::Bucket;
use crate::model::{limits, text};
use crate::sidecars::process::Process;
use crate::sidecars::{dial, target};

/// Some proxies know a probe by the start of this.
const USER_AGENT: &str = "kube-probe/bookend";
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The whole node's allowance of probes. It limits how many begin, so a probe that hangs costs other pods nothing.
pub(crate) struct Allowance(Mutex<Bucket>);

impl Default for Allowance {
    fn default() -> Self {
        Self(Mutex::new(Bucket::with_rate(limits::PROBE_RATE)))
    }
}

/// Runs one pod's probes.
pub(super) struct Prober {
    cri: Cri,
    allowance: Arc<Allowance>,
    /// A pod has one place in the node's queue, however many sidecars it has.
    place_in_queue: Mutex<()>,
}

/// The pod runs under this runtime, whose processes and network the node cannot see.
#[derive(Debug)]
struct Sandboxed(String);

impl fmt::Display for Sandboxed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Bookend cannot enter the network of a pod under {}",
            self.0
        )
    }
}

/// The way into a sidecar's network.
struct Route {
    network: Arc<std::fs::File>,
    address: SocketAddr,
}

/// A sidecar that has been slow to get ready, or is slow to answer, is asked less often.
fn pause(probed_for: Duration, answer_took: Duration) -> Duration {
    let pause = (probed_for / 50).max(answer_took);
    pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

impl Prober {
    pub(super) fn new(cri: Cri, allowance: Arc<Allowance>) -> Self {
        Self {
            cri,
            allowance,
            place_in_queue: Mutex::new(()),
        }
    }

    /// Tells `report` each answer, until the probe has passed or is found to be out of reach.
    pub(super) async fn until_passed(&self, test: &Test, run: &Run, report: impl Fn(ProbeResult)) {
        if let State::Running { since } = run.state {
            since.plus(test.initial_delay).arrive().await;
        }
        let first = Instant::now();
        let mut route = None;
        loop {
            self.take_turn(&test.action).await;
            let began = Instant::now();
            match self.attempt(test, run, &mut route).await {
                Ok(()) => return report(ProbeResult::Passed),
                Err(error) if error.is::<Sandboxed>() => {
                    return report(ProbeResult::OutOfReach(error.to_string()));
                }
                Err(error) => report(ProbeResult::Failed(text::clip(&format!("{error:#}"), 200))),
            }
            sleep(pause(first.elapsed(), began.elapsed())).await;
        }
    }

    async fn take_turn(&self, action: &Action) {
        let cost = match action {
            Action::Exec(_) => limits::EXEC_PROBE_COST,
            Action::FindListener => limits::LISTENER_PROBE_COST,
            Action::Call { .. } => 1.0,
        };
        let _place = self.place_in_queue.lock().await;
        self.allowance.0.lock().await.wait_to_spend(cost).await;
    }

    async fn attempt(&self, test: &Test, run: &Run, route: &mut Option<Route>) -> Result<()> {
        match &test.action {
            Action::Exec(command) => {
                let code = self.cri.exec(&run.id, command, test.timeout).await?;
                ensure!(code == 0, "its command exited with {code}");
                Ok(())
            }
            Action::FindListener => {
                let process = self.first_process(run).await?;
                let id = run.id.clone();
                let runtime = tokio::runtime::Handle::current();
                let look = move || {
                    // A process's descriptor registers with the runtime.
                    let _in_runtime = runtime.enter();
                    sockets::listens(&process, &id)
                };
                let listens = host::blocking(look).await?;
                ensure!(listens, "none of its processes has a listening socket");
                Ok(())
            }
            Action::Call {
                host,
                port,
                protocol,
            } => {
                let route = match route {
                    Some(known) => known,
                    None => route.insert(self.route(run, host, *port).await?),
                };
                let answer = timeout(test.timeout, call(route, protocol)).await;
                answer
                    .ok()
                    .with_context(|| format!("no answer within {:?}", test.timeout))?
            }
        }
    }

    async fn first_process(&self, run: &Run) -> Result<Process> {
        let details = self.cri.details(&run.id).await?;
        let details = details.context("it is not running")?;
        if !details.is_runc() {
            bail!(Sandboxed(details.runtime_type));
        }
        Ok(Process::of_container(details.pid, &run.id)?)
    }

    async fn route(&self, run: &Run, host: &str, port: u16) -> Result<Route> {
        let network = self.first_process(run).await?.open("ns/net")?;
        let ip = target::address(host, self.cri.pod_address(&run.sandbox).await?)?;
        Ok(Route {
            network: Arc::new(network),
            address: SocketAddr::new(ip, port),
        })
    }
}

async fn call(route: &Route, protocol: &Protocol) -> Result<()> {
    let stream = dial::connect(route.network.clone(), route.address).await?;
    match protocol {
        Protocol::Tcp => Ok(()),
        Protocol::Grpc { service } => health::check(stream, service).await,
        Protocol::Http(get) => {
            let status = dial::get(stream, get, USER_AGENT).await?;
            // Kubelet follows a redirect, and may find a failure there. So a redirect is left to kubelet's result.
            ensure!(status.is_success(), "it answered {status}");
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[test]
    fn a_slow_sidecar_is_asked_less_often() {
        let millis = Duration::from_millis;
        for (probed_for, answer_took, want) in [
            (0, 1, 20),
            (1000, 1, 20),
            (10_000, 1, 200),
            (300_000, 1, 1000),
            (0, 400, 400),
        ] {
            assert_eq!(pause(millis(probed_for), millis(answer_took)), millis(want));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_nodes_probes_are_bounded_and_a_greedy_pod_does_not_queue_ahead() {
        let allowance = Arc::new(Allowance::default());
        let cri = Cri::new("/nowhere".as_ref()).unwrap();
        let greedy = Prober::new(cri.clone(), allowance.clone());
        let modest = Prober::new(cri, allowance);
        let exec = Action::Exec(Vec::new());
        let began = Instant::now();
        let many = async {
            join_all((0..100).map(|_| greedy.take_turn(&exec))).await;
            began.elapsed()
        };
        let one = async {
            sleep(Duration::from_secs(1)).await;
            modest.take_turn(&exec).await;
            began.elapsed()
        };
        let (many_took, one_took) = tokio::join!(many, one);
        assert!(many_took > Duration::from_secs(9), "{many_took:?}");
        assert!(one_took < Duration::from_millis(1250), "{one_took:?}");
    }
}
