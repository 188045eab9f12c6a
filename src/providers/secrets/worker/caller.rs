//! Makes one pod's calls to the clouds: within its budgets, and again after a failure that may pass.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use parking_lot::Mutex;
use reqwest::{RequestBuilder, Response};
use tokio::time::{Instant, sleep};

use crate::clients::tls;
use crate::model::{limits, text};
use crate::providers::budget::{Hold, PodBudget};
use crate::providers::secrets::plan::check_hosts;

const TIMEOUT: Duration = Duration::from_secs(10);
const TRIES: u32 = 4;
/// The longest pause before the second try. It doubles, and each pause is a random part of it.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// No further try is begun after this long. The caller reports the failure, and comes again.
const RETRY_WINDOW: Duration = Duration::from_secs(3);
/// The most of a `Retry-After` that is obeyed.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// JSON can make a secret six times as long.
const ANSWER_BYTES: usize = 8 * limits::CLOUD_SECRET_BYTES;
const PASSING_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
/// AWS sends these with the status 400.
const PASSING_CODES: [&str; 5] = [
    "IDPCommunicationError",
    "InvalidIdentityToken",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];

/// One of the clouds' services.
pub(super) struct Service {
    pub name: &'static str,
    /// Finds the code and the message in the body of a refusal.
    pub read_refusal: fn(&[u8]) -> (String, String),
}

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub why: String,
    /// The status and the code of the service's refusal, if that is what it was.
    pub refusal: Option<(u16, String)>,
}

impl Failure {
    fn may_pass(&self) -> bool {
        self.refusal.as_ref().is_none_or(|(status, code)| {
            PASSING_STATUSES.contains(status) || PASSING_CODES.contains(&code.as_str())
        })
    }

    /// Whether the service has refused what was asked, and would again.
    pub(super) fn is_final(&self) -> bool {
        !self.may_pass()
    }

    pub(super) fn has_code(&self, codes: &[&str]) -> bool {
        self.refusal
            .as_ref()
            .is_some_and(|(_, code)| codes.contains(&code.as_str()))
    }
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self { why, refusal: None }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        format!("{error:#}").into()
    }
}

pub(super) struct Caller {
    pub budget: Arc<PodBudget>,
    /// Every host that the pod's secrets have been in.
    hosts: Mutex<BTreeSet<String>>,
    /// By host: until when its `Retry-After` holds, and the failure that is the answer meanwhile.
    pauses: Mutex<BTreeMap<String, (Instant, Failure)>>,
}

impl Caller {
    pub(super) fn new(budget: Arc<PodBudget>) -> Self {
        Self {
            budget,
            hosts: Mutex::default(),
            pauses: Mutex::default(),
        }
    }

    /// A plan sees only one start's references, and those can differ from start to start.
    pub(super) fn admit_host(&self, host: String) -> Result<(), String> {
        let mut hosts = self.hosts.lock();
        hosts.insert(host.clone());
        check_hosts(&hosts).inspect_err(|_| _ = hosts.remove(&host))
    }

    /// Gives the body of a good answer. `request` is called for each try.
    pub(super) async fn call(
        &self,
        service: &Service,
        host: &str,
        request: impl Fn() -> Result<RequestBuilder>,
    ) -> Result<Vec<u8>, Failure> {
        self.with_retries(host, || async {
            self.budget.until_cloud_may_be_called().await;
            self.attempt(service, host, request()?).await
        })
        .await
    }

    async fn with_retries<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        host: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T, Failure> {
        let last_try = Instant::now() + RETRY_WINDOW;
        let mut tries = 0;
        loop {
            let pause = self.pauses.lock().get(host).cloned();
            if let Some((until, failure)) = pause.filter(|(until, _)| Instant::now() < *until) {
                if last_try < until {
                    return Err(failure);
                }
                sleep(until - Instant::now() + FIRST_PAUSE.mul_f64(fastrand::f64())).await;
            }
            let failure = match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            let longest = FIRST_PAUSE * (1 << tries);
            tries += 1;
            if failure.is_final() || tries == TRIES || last_try < Instant::now() {
                return Err(failure);
            }
            sleep(longest.mul_f64(fastrand::f64())).await;
        }
    }

    async fn attempt(
        &self,
        service: &Service,
        host: &str,
        request: RequestBuilder,
    ) -> Result<Vec<u8>, Failure> {
        let name = service.name;
        let unreachable = |error: anyhow::Error| {
            error.context(format!("cannot reach {name} at {host} from the node"))
        };
        let response = request.timeout(TIMEOUT).send().await;
        let response = response.map_err(tls::cause).map_err(unreachable)?;
        let status = response.status().as_u16();
        let retry_after = retry_after(&response);
        let body = read_body(response, self.budget.fetched.hold()).await;
        let body =
            body.map_err(|error| error.context(format!("cannot read the answer of {name}")))?;
        if status == 200 {
            return Ok(body);
        }
        let (code, message) = (service.read_refusal)(&body);
        let code = text::clip(&code, 100);
        let message = Vec::from_iter(text::clip(&message, 600).split_whitespace()).join(" ");
        let failure = Failure {
            why: format!("{name} said {status} {code}").trim_end().to_owned() + ": " + &message,
            refusal: Some((status, code)),
        };
        if let Some(pause) = retry_after {
            let until = Instant::now() + pause;
            self.pauses
                .lock()
                .insert(host.into(), (until, failure.clone()));
        }
        Err(failure)
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response
        .headers()
        .get("retry-after")?
        .to_str()
        .ok()?
        .trim()
        .parse()
        .ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}

async fn read_body(mut response: Response, mut room: Hold) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(tls::cause)? {
        let size = body.len() + chunk.len();
        ensure!(
            size <= ANSWER_BYTES,
            "it is over the limit of {ANSWER_BYTES} bytes"
        );
        room.resize(size).map_err(|why| anyhow!("{why}"))?;
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Serde's own message could quote a secret.
pub(super) fn read_json<T: serde::de::DeserializeOwned>(
    service: &Service,
    body: &[u8],
) -> Result<T, Failure> {
    serde_json::from_slice(body).map_err(|_| {
        format!(
            "the answer of {} is not in the form that it has",
            service.name
        )
        .into()
    })
}

/// The text at this JSON pointer, or an empty one.
pub(super) fn text_at(json: &serde_json::Value, pointer: &str) -> String {
    let found = json.pointer(pointer).and_then(serde_json::Value::as_str);
    found.unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::providers::budget::tests::budget;

    fn refusal(status: u16, code: &str) -> Failure {
        Failure {
            why: code.into(),
            refusal: Some((status, code.into())),
        }
    }

    /// When each try began.
    async fn tries(caller: &Caller, host: &str, failure: &Failure) -> Vec<Duration> {
        let began = Instant::now();
        let times = RefCell::new(Vec::new());
        let attempt = || async {
            times.borrow_mut().push(began.elapsed());
            Err::<(), _>(failure.clone())
        };
        caller.with_retries(host, attempt).await.unwrap_err();
        times.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn throttling_is_tried_again_at_random_times_and_a_missing_right_is_not() {
        let caller = Caller::new(budget());
        let denied = refusal(400, "AccessDeniedException");
        assert_eq!(tries(&caller, "a", &denied).await.len(), 1);
        let mut all = BTreeSet::new();
        for _ in 0..10 {
            let times = tries(&caller, "a", &refusal(400, "ThrottlingException")).await;
            assert_eq!(times.len(), 4);
            all.insert(times);
        }
        assert!(all.len() > 5);
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_holds_for_its_host_alone() {
        let caller = Caller::new(budget());
        let busy = refusal(429, "Throttled");
        let pause = |seconds| {
            let until = Instant::now() + Duration::from_secs(seconds);
            caller
                .pauses
                .lock()
                .insert("a".into(), (until, busy.clone()));
        };
        pause(30);
        assert!(tries(&caller, "a", &busy).await.is_empty());
        assert_eq!(tries(&caller, "b", &busy).await.len(), 4);
        pause(2);
        assert!(tries(&caller, "a", &busy).await[0] >= Duration::from_secs(2));
    }

    #[test]
    fn a_pod_has_only_so_many_hosts_in_its_life() {
        let caller = Caller::new(budget());
        let admitted = (0..100).filter(|n| caller.admit_host(n.to_string()).is_ok());
        assert_eq!(admitted.count(), limits::CLOUD_HOSTS);
        assert!(caller.admit_host("0".into()).is_ok());
    }
}
