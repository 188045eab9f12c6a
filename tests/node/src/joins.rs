//! Nodes that join while pods are pending for them, and that get Bookend's image late.

use std::time::Instant;

use testkit::api::Namespace;
use testkit::laptop::bookend;
use testkit::node::member::Member;
use testkit::pod::{Template, sidecar};
use testkit::{in_parallel, pause, vault};

use crate::fleet::{AWS, AZURE, Load, found, on, witnessed};
use crate::team;

const JOINS: usize = 30;
const JOINS_AT_ONCE: usize = 3;
const IMAGE_DELAY_SECONDS: f64 = 10.0;

/// How a pool's nodes are made.
pub struct Pool<'a> {
    /// It runs on the node before its kubelet does.
    pub prepare: &'a (dyn Fn(&Member) + Sync),
    pub kubelet_flags: &'a str,
}

impl Pool<'_> {
    /// Gives the node once its two Jobs have completed, and the seconds from the image's arrival until then.
    pub fn join(&self, team: &Namespace) -> (Member, f64) {
        let member = Member::boot();
        (self.prepare)(&member);
        let with_label =
            Template::new([sidecar("azwi-proxy", ""), witnessed(&[AZURE, AWS], "true")]);
        let with_label = with_label.azure().vault(&[vault::PASSWORD_FILE]);
        // Nothing on this pod shows that its ServiceAccount has a role.
        let plain = Template::new([witnessed(&[AWS], "true")]);
        let jobs = [("labelled", with_label), ("plain", plain)].map(|(kind, template)| {
            let name = format!("{}-{}-{kind}", team.0, member.name);
            team.job(&name, &on(&member.name, template.account("app")));
            name
        });
        member.join(self.kubelet_flags);
        pause(IMAGE_DELAY_SECONDS);
        member.import("bookend.tar");
        let arrived = Instant::now();
        for job in jobs {
            assert_eq!(team.outcome(&job), "Complete", "{job}");
        }
        (member, arrived.elapsed().as_secs_f64())
    }

    pub fn assert_that_no_join_has_a_bare_pod(&self, name: &str) {
        let load = Load::start(&format!("load-{name}"));
        let team = team(name);
        let mut seconds = in_parallel(JOINS_AT_ONCE, 0..JOINS, |_| self.join(&team).1);
        assert_eq!(found("bare", name), [""; 0]);
        assert_eq!(found("served", name).len(), 2 * JOINS);
        assert_eq!(load.finish(), 0);
        seconds.sort_by(f64::total_cmp);
        println!(
            "{JOINS} joins, and no pod bare. From the image to the end of the node's Jobs: median {:.0} s, at most {:.0} s",
            seconds[JOINS / 2],
            seconds[JOINS - 1]
        );
    }
}

/// On how many nodes `doctor` sees nothing that guards a join.
pub fn nodes_warned_of() -> u64 {
    let report = bookend("doctor --all-nodes -o json").json();
    assert_eq!(report["answered"], report["nodes"], "{report}");
    let mut warnings = report["warnings"].as_object().unwrap().iter();
    let found = warnings.find(|(warning, _)| warning.starts_with("new nodes: "));
    found.map_or(0, |(_, nodes)| nodes.as_u64().unwrap())
}
