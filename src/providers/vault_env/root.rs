//! The provider's half in the core: it hands the pod to the worker, and checks the variables that come back.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::NAME;
use super::launcher::AUTHORITY_FILE;
use super::plan::Settings;
use crate::clients::tls;
use crate::model::limits;
use crate::model::pod::Container;
use crate::model::text;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Assignment, Progress};
use crate::providers::plan::Injection;
use crate::providers::questions::{Answer, Notice, Notices, Question, QuestionId};
use crate::providers::vault::messages::{Record, Request};
use crate::providers::vault::root::SessionBroker;
use crate::providers::vault::setup::Setup;
use crate::providers::wall::root::{Broker, Delegation, Reply};

const RECORDS: [Record; 2] = [Record::VariablesSession, Record::VariablesFetched];
/// A worker that keeps to its own limit on the secrets never gets near this.
const MOST_ANSWER_BYTES: usize = 2 * limits::ENVIRONMENT_BYTES;

pub(super) async fn keep(work: Assignment<'_>) -> Infallible {
    let task = work.task;
    let Some(settings) = Settings::of(work.grant) else {
        (task.report)(Progress::Trouble(
            "the pod's stored plan is damaged; delete the pod".into(),
        ));
        return std::future::pending().await;
    };
    let budget = PodBudget::of(task.pod);
    let own_login = settings.own_login.clone().map(Setup::plain);
    let broker = VariablesBroker {
        session: SessionBroker::new(work, &budget, own_login.as_ref(), &RECORDS),
        work,
        settings: &settings,
        asked: Mutex::default(),
        to_worker: Notices::default(),
    };
    let delegation = Delegation {
        provider: NAME,
        pod: task.pod,
        work: work.grant,
        network: None,
        notices: Some(&broker.to_worker),
    };
    tokio::select! {
        never = work.services.worker.delegate(delegation, &broker) => never,
        never = broker.pass_notices_on() => never,
        never = broker.session.store_unsaved() => never,
    }
}

/// The variables that an answer to one question may set.
struct Allowed {
    question: QuestionId,
    /// Digests of the names of those that have references. A name can be long, and a pod can have many.
    references: Vec<u64>,
    /// The start asks for whole secrets, whose keys only Vault knows.
    any_name: bool,
}

fn digest(name: &str) -> u64 {
    use sha2::{Digest, Sha256};
    let bytes = Sha256::digest(name);
    u64::from_be_bytes(std::array::from_fn(|index| bytes[index]))
}

impl Allowed {
    fn by(question: &Question, settings: &Settings) -> Self {
        let references = question.references.iter().take(limits::REFERENCES);
        Self {
            question: question.id(),
            references: references.map(|(name, _)| digest(name)).collect(),
            any_name: settings.wants_whole_secrets(question),
        }
    }

    fn check(&self, given: &Injection, container: &Container, settings: &Settings) -> Result<()> {
        let within_plan = Injection {
            env: given.env.clone(),
            mounts: match given.mounts.is_empty() {
                true => Vec::new(),
                false => settings.launcher.mounts(container),
            },
            ..Injection::default()
        };
        ensure!(
            *given == within_plan,
            "the pod's plan gives a container only variables and Vault's authority"
        );
        let sizes = given
            .env
            .iter()
            .map(|(name, value)| name.len() + value.len());
        ensure!(
            sizes.sum::<usize>() <= MOST_ANSWER_BYTES,
            "it is over {MOST_ANSWER_BYTES} bytes"
        );
        for (name, _) in &given.env {
            let is_asked_for = self.references.contains(&digest(name));
            let is_plain = !name.starts_with('-') && !name.contains('=');
            let may_be_added = self.any_name || settings.launcher.may_set(name);
            ensure!(
                is_asked_for || (is_plain && may_be_added && !container.sets(name)),
                "{} has not asked for the variable {}",
                container.name,
                text::quote(name)
            );
        }
        Ok(())
    }
}

struct VariablesBroker<'a> {
    session: SessionBroker<'a>,
    work: Assignment<'a>,
    settings: &'a Settings,
    /// By the container's name, for the starts that the runtime has asked about.
    asked: Mutex<BTreeMap<String, Allowed>>,
    to_worker: Notices,
}

impl VariablesBroker<'_> {
    async fn pass_notices_on(&self) -> Infallible {
        loop {
            let notice = self.work.notices.take().await;
            match &notice {
                Notice::Asked(question) => {
                    let allowed = Allowed::by(question, self.settings);
                    let container = question.container.clone();
                    self.asked.lock().insert(container, allowed);
                }
                Notice::Created(container) => _ = self.asked.lock().remove(container),
            }
            self.to_worker.tell(notice);
        }
    }

    fn take_answer(&self, name: &str, answer: Option<Answer>) -> Result<()> {
        let container = self.work.task.pod.container(name);
        let container = container.filter(|_| self.work.grant.containers.contains_key(name));
        let container = container.context("the pod's plan has no such container")?;
        let Some(mut answer) = answer else {
            (self.work.answer)(name, None);
            return Ok(());
        };
        let asked = self.asked.lock();
        // The worker answers ahead for a first start, as far as the pod's spec tells of it.
        let expected = self.settings.first_start(container);
        let expected = expected.map(|question| Allowed::by(&question, self.settings));
        let mut questions = asked.get(name).into_iter().chain(&expected);
        let Some(allowed) = questions.find(|allowed| allowed.question == answer.question) else {
            // Its start has been made, or has given way to another.
            return Ok(());
        };
        answer.result = match answer.result {
            Ok(injection) => match allowed.check(&injection, container, self.settings) {
                Ok(()) => Ok(injection),
                Err(why) => Err(format!("the worker's answer is refused: {why}")),
            },
            Err(why) => Err(text::clip(&why, limits::WORKER_REASON_CHARACTERS)),
        };
        (self.work.answer)(name, Some(answer));
        Ok(())
    }

    fn copy_authority(&self) -> Result<()> {
        ensure!(
            self.settings.launcher.authority_folder.is_some(),
            "the pod's plan does not give it Vault's authority"
        );
        let task = self.work.task;
        let config = task.config();
        let file = config.vault.ca_file.as_ref();
        let pem = tls::read(file.context("vault.caFile is no longer set")?)?;
        let certificates = only_certificates(&String::from_utf8_lossy(&pem));
        task.write_public(AUTHORITY_FILE, certificates.as_bytes())
    }
}

impl Broker for VariablesBroker<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Session(request) => self.session.serve(request).await,
            Request::Answer(container, answer) => Reply::of(&self.take_answer(&container, answer)?),
            Request::CopyAuthority => Reply::of(&self.copy_authority()?),
            _ => bail!("this work allows no such request"),
        }
    }

    fn report_outage(&self, why: &str) {
        self.session.report_outage(why);
    }

    /// Nobody keeps these answers current now. Without them, each container's next try asks again.
    fn forget_worker(&self) {
        for container in self.work.grant.containers.keys() {
            (self.work.answer)(container, None);
        }
    }
}

/// The operator's file may also hold a private key, which no pod may see.
fn only_certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = pem.split(BEGIN).skip(1);
    let bodies = blocks.filter_map(|block| Some(block.split_once(END)?.0));
    let whole = bodies.filter(|body| !body.contains('-'));
    whole.map(|body| format!("{BEGIN}{body}{END}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::providers::plan::Mount;

    #[test]
    fn a_key_in_the_authoritys_file_stays_behind() {
        let block = |kind| format!("-----BEGIN {kind}-----\nQUJD\n-----END {kind}-----\n");
        let pem = ["CERTIFICATE", "PRIVATE KEY", "CERTIFICATE"].map(block);
        assert_eq!(only_certificates(&pem.concat()), pem[0].repeat(2));
    }

    fn is_taken(variables: &[(&str, &str)], given: &Injection) -> bool {
        let container = from_yaml("{name: app, env: [{name: OWN}]}");
        let settings = Settings::default();
        let variables = variables
            .iter()
            .map(|(n, v)| (n.to_string(), v.to_string()));
        let allowed = Allowed::by(&Question::about("app", 0, variables), &settings);
        allowed.check(given, &container, &settings).is_ok()
    }

    #[test]
    fn an_answer_sets_only_what_its_start_has_asked_for() {
        let reference = [("PASSWORD", "vault:kv/a#b")];
        let whole = [("VAULT_FROM_PATH", "kv/a")];
        for (name, with_reference, with_whole_secret) in [
            ("PASSWORD", true, true),
            ("VAULT_ADDR", true, true),
            ("LD_PRELOAD", false, true),
            ("OWN", false, false),
            ("OWN=x", false, false),
            ("-OWN", false, false),
        ] {
            let given = Injection {
                env: vec![(name.into(), "value".into())],
                ..Injection::default()
            };
            assert_eq!(is_taken(&reference, &given), with_reference, "{name}");
            assert_eq!(is_taken(&whole, &given), with_whole_secret, "{name}");
        }
    }

    #[test]
    fn an_answer_has_a_limit_on_its_size() {
        let of_size = |bytes| Injection {
            env: vec![("P".into(), "a".repeat(bytes))],
            ..Injection::default()
        };
        let reference = [("P", "vault:kv/a#b")];
        assert!(is_taken(&reference, &of_size(limits::ENVIRONMENT_BYTES)));
        assert!(!is_taken(&reference, &of_size(MOST_ANSWER_BYTES)));
    }

    #[test]
    fn an_answer_mounts_nothing_of_its_own() {
        let mount = Mount {
            destination: "/theirs".into(),
            source: "../other-pod".into(),
            writable: true,
        };
        let with_mount = Injection {
            mounts: vec![mount],
            ..Injection::default()
        };
        let with_scratch = Injection {
            scratch: vec!["/etc".into()],
            ..Injection::default()
        };
        assert!(is_taken(&[], &Injection::default()));
        assert!(!is_taken(&[], &with_mount));
        assert!(!is_taken(&[], &with_scratch));
    }
}
