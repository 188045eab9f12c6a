//! `cargo xtask soak`, from inside the node: mixed Jobs, with the gate on, while things crash.
//!
//! The first half has every fault. In the second, one daemon lives through all the faults that do not end it, so that
//! a leak would show: what it holds at rest is compared early in that half and at its end.

mod faults;
mod job;
mod outcome;
mod rest;

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread::ScopedJoinHandle;
use std::time::Instant;

use anyhow::{Result, ensure};
use fastrand::Rng;
use node_tests::providers;
use testkit::api::{self, Namespace, text};
use testkit::{cloud, daemon, pause, secrets, vault};

use self::faults::{Fault, History, Victims};
use self::outcome::Outcome;
use self::rest::{AtRest, Resident};
use crate::neighbours::beside_pressing;

/// Faults are paced by Jobs and not by the clock, so that a slow machine meets as many as a fast one.
const JOBS_PER_FAULT: usize = 10;
const JOBS_AT_ONCE: usize = 24;
/// Throughout, one call in this many to a cloud's secrets is throttled or fails.
const CALLS_PER_CLOUD_FAILURE: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value_t = 3000)]
    jobs: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Leave out the ten pods that press on Bookend's limits
    #[arg(long)]
    no_neighbours: bool,
}

struct Soak {
    victims: Victims,
    history: History,
    rng: Rng,
    neighbours: Option<Namespace>,
    outcomes: BTreeMap<Outcome, usize>,
}

impl Soak {
    /// The neighbours have gone at its end, so that the daemon can come to rest.
    fn phase(&mut self, jobs: Range<usize>, faults: &[Fault], jobs_per_fault: usize) {
        let Some(team) = self.neighbours.take() else {
            return self.run_jobs(jobs, faults, jobs_per_fault);
        };
        beside_pressing(&team, || self.run_jobs(jobs, faults, jobs_per_fault));
        team.clear();
        self.neighbours = Some(team);
    }

    /// Runs these Jobs to their ends. The faults are dealt from shuffled decks.
    fn run_jobs(&mut self, jobs: Range<usize>, faults: &[Fault], jobs_per_fault: usize) {
        let began = Instant::now();
        let history = &self.history;
        let mut deck = Vec::new();
        std::thread::scope(|scope| {
            let mut running = Vec::<ScopedJoinHandle<'_, _>>::new();
            for group in Vec::from_iter(jobs.clone()).chunks(jobs_per_fault) {
                for &number in group {
                    while running.iter().filter(|job| !job.is_finished()).count() >= JOBS_AT_ONCE {
                        pause(0.1);
                    }
                    let template = job::template(number, &mut self.rng);
                    running.push(scope.spawn(move || job::run(number, &template, history)));
                }
                pause(0.5 + self.rng.f64() * 2.0);
                if deck.is_empty() {
                    deck = faults.to_vec();
                    self.rng.shuffle(&mut deck);
                }
                if let Some(fault) = deck.pop() {
                    history.during(fault, || self.victims.inflict(fault, &mut self.rng));
                }
            }
            for job in running {
                let outcome = job.join().unwrap_or(Outcome::TestPanicked);
                *self.outcomes.entry(outcome).or_default() += 1;
            }
        });
        println!(
            "Jobs {jobs:?} took {:.0?}; so far: {:?}",
            began.elapsed(),
            self.outcomes
        );
    }

    fn check_promises(&self, jobs: usize) -> Result<()> {
        let outcomes = &self.outcomes;
        ensure!(
            outcomes.keys().all(|outcome| outcome.is_sound()),
            "a promise was broken"
        );
        let completed = outcomes.get(&Outcome::Completed).copied().unwrap_or(0);
        ensure!(completed * 2 >= jobs, "too few Jobs completed");
        for line in daemon::log() {
            let message = text(&line["message"]);
            ensure!(
                !message.ends_with(" without its identity"),
                "a container was bare: {line}"
            );
            // The tracer would have made its exit code 0.
            let stops_main = message == "stopping" && line["container"] == job::MAIN;
            ensure!(!stops_main, "a main container was stopped: {line}");
        }
        ensure!(
            api::writes_by_bookend().is_empty(),
            "the audit log shows a write other than a TokenRequest"
        );
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments { jobs, seed, .. } = arguments;
    let began = Instant::now();
    cloud::verify("a.b.c", "").ok(); // fetches the API server's keys while it is surely up
    daemon::allow_audiences();
    providers::allow_audiences();
    secrets::stores().fails_one_in = CALLS_PER_CLOUD_FAILURE;
    let mut soak = Soak {
        victims: Victims::start(vault::Durable::start()),
        history: History::default(),
        rng: Rng::with_seed(seed),
        neighbours: (!arguments.no_neighbours).then(|| node_tests::team("neighbours")),
        outcomes: BTreeMap::new(),
    };
    let half = jobs / 2;
    // Tables grow to the most Jobs that they have held at once, so even a short run warms up with that many, or with a
    // quarter of all its Jobs if that is fewer.
    let warm_up = (jobs / 20).max(JOBS_AT_ONCE.min(jobs / 4));
    let warmed_up = half + warm_up;
    let measured = jobs - warmed_up;
    let every_fault = [&Fault::END_THE_DAEMON[..], &Fault::SPARE_THE_DAEMON].concat();
    // Even a short run gets through one deck.
    let pace = (half / every_fault.len()).clamp(1, JOBS_PER_FAULT);
    soak.phase(0..half, &every_fault, pace);
    let resident = Resident::start(measured);
    soak.phase(half..warmed_up, &Fault::SPARE_THE_DAEMON, JOBS_PER_FAULT);
    let early = AtRest::wait(soak.victims.daemon(), resident.as_ref());
    println!("at rest after {warmed_up} Jobs: {early}");
    soak.phase(warmed_up..jobs, &Fault::SPARE_THE_DAEMON, JOBS_PER_FAULT);
    println!(
        "{jobs} Jobs in {:.0?}, seed {seed}\nfaults: {:?}\noutcomes: {:#?}",
        began.elapsed(),
        soak.history.counts(),
        soak.outcomes
    );
    let growth = early.ensure_no_growth(soak.victims.daemon(), resident.as_ref(), measured);
    soak.check_promises(jobs).and(growth)
}
