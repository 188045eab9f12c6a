//! The whole of Bookend against the whole of what it replaces: the three real webhooks, the real agent, and a native
//! sidecar. The webhooks are called only for the rival's pods, and Bookend stands down for those.

use anyhow::{Result, ensure};
use serde_json::json;
use testkit::api::{Namespace, Pod};
use testkit::daemon::{self, Daemon, Gate};
use testkit::peers::{Provider, Webhook};
use testkit::pod::{Template, idle, sidecar};
use testkit::{in_parallel, must, node, pause, server, vault};

use super::memory::total_size;
use super::rounds::{self, Samples, TO_COMPLETE};
use super::statistics::{compare, mean};
use super::{holds, processor, starts};

const RIVAL: (&str, &str) = ("bookend.test/rival", "true");
const MANY: usize = 50;
const BURST: &str = "50 Jobs at once, until the last is Complete";
/// A burst takes a minute or so, so there is one for each five of the usual samples.
const FEWER_BURSTS: usize = 5;
/// It takes this many times the usual samples to tell a ratio of 1.02 from one of 1.05.
const MORE_SAMPLES: usize = 5;
/// An agent takes a core for about a second, which would slow down the next Job of either side.
const GAP_WITH_AGENTS: f64 = 1.5;

fn webhooks() -> [Webhook; 3] {
    [
        (Provider::Azure, "azure-webhook"),
        (Provider::Eks, "eks-webhook"),
        (Provider::Vault, "vault-injector"),
    ]
    .map(|(provider, name)| Webhook::start_for_label(provider, name, RIVAL))
}

fn with_identities(template: Template) -> Template {
    template
        .azure()
        .account("app")
        .vault(&[vault::PASSWORD_FILE])
}

fn for_rival(template: Template) -> Template {
    with_identities(template).label(RIVAL.0, RIVAL.1)
}

fn our_job() -> Template {
    with_identities(holds::held([holds::side(), holds::main()]))
}

/// With the agent as a sidecar too, the Job would never end.
fn rivals_job() -> Template {
    for_rival(holds::native()).vault(&[("agent-pre-populate-only", "true")])
}

/// Each side has to have done its own work, and all of it.
fn ensure_served(pod: &Pod, by_webhooks: bool) -> Result<()> {
    let spec = pod.get()["spec"].to_string();
    for sign in ["AZURE_CLIENT_ID", "AWS_ROLE_ARN", "vault-agent-init"] {
        ensure!(spec.contains(sign) == by_webhooks, "{}: {sign}", pod.name);
    }
    let was_injected = !daemon::lines(pod, "injected").is_empty();
    ensure!(was_injected != by_webhooks, "{}: Bookend's part", pod.name);
    Ok(())
}

fn refusals() -> f64 {
    daemon::metric("bookend_refused_total", "").abs()
}

fn compare_times(found: &Samples, what: &'static str, kind: &'static str, rival: &'static str) {
    compare(
        &format!("{what}, s, {kind} against {rival}"),
        &found[&(kind, what)],
        &found[&(rival, what)],
        mean,
    );
}

pub fn jobs(team: &Namespace, samples: usize) -> Result<()> {
    let _webhooks = webhooks();
    let plain = starts::rival(Template::new([sidecar("main", "--run 3000")]));
    let ours = ("bookend", our_job());
    let plain = ("one-container", plain);
    let check = |kind: &str, pod: &Pod| {
        if kind != "one-container" {
            ensure_served(pod, kind == "stack")?;
        }
        Ok(Vec::new())
    };
    let variants = [ours.clone(), plain.clone(), ("stack", rivals_job())];
    let found = rounds::run(team, samples * 3 / 2, &variants, GAP_WITH_AGENTS, check)?;
    compare_times(&found, TO_COMPLETE, "bookend", "stack");
    // Nothing that runs the same work can do better than this.
    compare_times(&found, TO_COMPLETE, "one-container", "stack");

    let variants = [ours, plain];
    let found = rounds::run(team, samples * MORE_SAMPLES, &variants, rounds::GAP, check)?;
    compare_times(&found, TO_COMPLETE, "bookend", "one-container");
    println!("Refusals: {}", refusals());
    Ok(())
}

/// Gives the seconds that the burst took. It prints how busy the cores were, which shows who sets that time.
fn burst(team: &Namespace, daemon: &Daemon, kind: &str, template: &Template) -> Result<f64> {
    let machine_before = processor::by_machine()?;
    let daemon_before = processor::by_daemon(daemon)?;
    let took = rounds::all_at_once(team, MANY, template)?;
    let by_machine = processor::by_machine()? - machine_before;
    let by_daemon = processor::by_daemon(daemon)? - daemon_before;
    println!(
        "  {kind}: {took:.1} s; processor time {by_machine:.1} s, of which the daemon's is {by_daemon:.2} s"
    );
    team.clear();
    Ok(took)
}

pub fn bursts(team: &Namespace, daemon: &Daemon, samples: usize) -> Result<()> {
    let _webhooks = webhooks();
    // Two containers that get nothing and end by themselves. No way to inject and to stop can do better than this.
    let containers = ["first", "second"].map(|name| sidecar(name, "--run 3000"));
    let plain_job = starts::rival(Template::new(containers));
    let mut variants = [
        ("bookend", our_job()),
        ("two-containers", plain_job),
        ("stack", rivals_job()),
    ];
    let bursts = samples.div_ceil(FEWER_BURSTS);
    let mut found = Samples::new();
    for _ in 0..bursts {
        fastrand::shuffle(&mut variants);
        for (kind, template) in &variants {
            let took = burst(team, daemon, kind, template)?;
            found.entry((kind, BURST)).or_default().push(took);
        }
    }
    compare_times(&found, BURST, "bookend", "stack");
    compare_times(&found, BURST, "two-containers", "stack");
    compare_times(&found, BURST, "bookend", "two-containers");
    println!("Refusals in those {} Jobs: {}", MANY * bursts, refusals());
    Ok(())
}

/// In MB. Each page counts once, and is shared out among the processes that map it.
fn start_many(team: &Namespace, name: &str, template: &Template) -> Vec<Pod> {
    in_parallel(4, 0..MANY, |n| {
        let pod = team.pod(&format!("{name}-{n}"), template);
        pod.reaches("app", "running");
        pod
    })
}

pub fn memory(team: &Namespace, daemon: &Daemon, gate: &Gate) -> Result<()> {
    const SETTLE_SECONDS: f64 = 35.0;
    let webhooks = webhooks();
    let app = Template::new([idle("app")]);
    let pods = start_many(team, "ours", &with_identities(app.clone()));
    ensure_served(&pods[0], false)?;
    pause(SETTLE_SECONDS);
    let of_daemon = total_size(daemon.processes())?;
    let of_gate = total_size(gate.pair())?;
    team.clear();

    let pods = start_many(team, "rival", &for_rival(app));
    ensure_served(&pods[0], true)?;
    pause(SETTLE_SECONDS);
    let agents = must("pgrep -f ^vault.agent");
    ensure!(agents.lines().count() == MANY, "not one agent for each pod");
    let of_agents = total_size(agents.lines())?;
    let of_webhooks = total_size(webhooks.iter().filter_map(Webhook::pid))?;
    let share = (of_agents + of_webhooks) / (of_daemon + of_gate);
    println!(
        "Proportional set size with {MANY} pods, MB: the daemon {of_daemon:.1}, the gate and its supervisor {of_gate:.1}; \
         the agents {of_agents:.0}, the webhooks {of_webhooks:.0}; ratio 1/{share:.0}"
    );
    Ok(())
}

pub fn slow_vault(team: &Namespace, daemon: &Daemon, samples: usize) -> Result<()> {
    let _webhooks = webhooks();
    let relay = format!("{}:8290", node::ADDRESS);
    let address = format!("http://{relay}");
    let second = std::time::Duration::from_secs(1);
    server::relay(&relay, format!("{}:8200", node::ADDRESS), second);
    let app = Template::new([idle("app")]).vault(&[("service", &address)]);
    let variants = [with_identities(app.clone()), for_rival(app)];
    // Without the setting, a start takes so long that few samples tell it from the agent's.
    for (wakes, samples) in [(true, samples), (false, samples.div_ceil(3))] {
        let vault = json!({"allowedAddresses": [address]});
        daemon.reconfigure(json!({"vault": vault, "nri": {"wakeKubelet": wakes}}));
        let times = starts::side_by_side(team, samples, &variants)?;
        compare(
            &format!(
                "Pod to running when each of Vault's answers takes 1 s, wakeKubelet {wakes}, s"
            ),
            &times[0],
            &times[1],
            mean,
        );
        team.clear();
    }
    Ok(())
}
