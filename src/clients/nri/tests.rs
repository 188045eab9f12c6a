//! The corners of the protocol that a test node does not reach at will. The node tests cover the rest.

use std::cell::RefCell;

use super::*;

#[derive(Default)]
struct Recorder(RefCell<Vec<String>>, NodeState);

impl Plugin for Recorder {
    const NAME: &str = "recorder";
    const INDEX: &str = "10";
    const EVENTS: &[Event] = &[Event::SandboxStarted, Event::ContainerStopped];
    const VALIDATES: bool = true;

    async fn expected_state(&self, _: &str, _: Duration) -> Result<NodeState, String> {
        Ok(self.1.clone())
    }

    fn synchronized(&self, runtime: &str, pods: Vec<Sandbox>, containers: Vec<Container>) {
        self.0.borrow_mut().push(format!(
            "{runtime}: {} pods, {} containers",
            pods.len(),
            containers.len()
        ));
    }

    async fn create(
        &self,
        _: &Sandbox,
        _: &Container,
        timeout: Duration,
    ) -> Result<Adjustment, String> {
        Err(format!("refused within {timeout:?}"))
    }

    fn event(&self, event: Event, pod: &Sandbox, _: Option<&Container>) {
        self.0.borrow_mut().push(format!("{event:?} {}", pod.name));
    }
}

fn session(plugin: &Recorder) -> Session<'_, Recorder> {
    Session {
        plugin,
        runtime: String::new(),
        longest_stall: None,
        unsent: NodeState::default(),
        pods: Vec::new(),
        containers: Vec::new(),
    }
}

async fn call(
    session: &mut Session<'_, Recorder>,
    method: &str,
    message: impl Message,
) -> Result<Answer> {
    send(session, method, message.encode_to_vec()).await
}

async fn send(
    session: &mut Session<'_, Recorder>,
    method: &str,
    payload: Vec<u8>,
) -> Result<Answer> {
    let request = wire::Request {
        method: method.into(),
        payload: payload.into(),
        timeout_nano: 1_000_000_000,
        ..Default::default()
    };
    let packet = Packet {
        stream: Stream::Plugin,
        call: 1,
        kind: mux::REQUEST,
        body: request.encode_to_vec().into(),
    };
    let response = wire::Response::decode(session.handle(packet).await?.unwrap().body).unwrap();
    let status = response.status.unwrap();
    Ok(if status.code == 0 {
        Ok(response.payload)
    } else {
        Err(status)
    })
}

fn configure(request_timeout: i64) -> wire::ConfigureRequest {
    wire::ConfigureRequest {
        runtime_name: "containerd".into(),
        runtime_version: "2".into(),
        request_timeout,
    }
}

#[tokio::test(start_paused = true)]
async fn a_split_and_late_synchronize_arrives_as_one() {
    let plugin = Recorder::default();
    let mut session = session(&plugin);
    let configured = call(&mut session, "Configure", configure(2000))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        wire::ConfigureResponse::decode(&*configured)
            .unwrap()
            .events,
        0x209
    );
    tokio::time::advance(Duration::from_secs(600)).await;
    for more in [true, true, false] {
        let part = wire::SynchronizeRequest {
            pods: vec![Sandbox::default()],
            containers: vec![Container::default(); 2],
            more,
        };
        let reply = call(&mut session, "Synchronize", part)
            .await
            .unwrap()
            .unwrap();
        assert_eq!(
            wire::SynchronizeResponse::decode(&*reply).unwrap().more,
            more
        );
    }
    assert_eq!(*plugin.0.borrow(), ["containerd 2: 3 pods, 6 containers"]);
}

#[tokio::test(start_paused = true)]
async fn a_stall_before_synchronize_on_the_oldest_runtime_ends_the_connection() {
    let plugin = Recorder::default();
    let mut session = session(&plugin);
    call(&mut session, "Configure", configure(0))
        .await
        .unwrap()
        .unwrap();
    session
        .watching_for_stalls(tokio::time::advance(Duration::from_secs(3)))
        .await;
    assert!(
        call(
            &mut session,
            "Synchronize",
            wire::SynchronizeRequest::default()
        )
        .await
        .is_err()
    );
    assert!(plugin.0.borrow().is_empty());
}

#[tokio::test]
async fn events_come_by_the_old_call_and_the_new() {
    let plugin = Recorder::default();
    let mut session = session(&plugin);
    let pod = |name: &str| {
        Some(Sandbox {
            name: name.into(),
            ..Default::default()
        })
    };
    call(
        &mut session,
        "StateChange",
        wire::StateChange {
            event: 1,
            pod: pod("old"),
            container: None,
        },
    )
    .await
    .unwrap()
    .unwrap();
    call(
        &mut session,
        "RunPodSandbox",
        wire::Subject {
            pod: pod("new"),
            container: None,
        },
    )
    .await
    .unwrap()
    .unwrap();
    assert_eq!(
        *plugin.0.borrow(),
        ["SandboxStarted old", "SandboxStarted new"]
    );
}

#[tokio::test]
async fn refusals_and_unknown_methods_have_their_codes() {
    let plugin = Recorder::default();
    let mut session = session(&plugin);
    let refused = call(&mut session, "CreateContainer", ())
        .await
        .unwrap()
        .unwrap_err();
    assert_eq!(
        (refused.code, refused.message.as_str()),
        (2, "refused within 1s")
    );
    assert_eq!(
        call(&mut session, "UpdatePodSandbox", ())
            .await
            .unwrap()
            .unwrap_err()
            .code,
        12
    );
}

#[tokio::test(start_paused = true)]
async fn the_oldest_runtime_may_take_long_to_list_the_node() {
    let plugin = Recorder::default();
    let mut session = session(&plugin);
    call(&mut session, "Configure", configure(0))
        .await
        .unwrap()
        .unwrap();
    session
        .watching_for_stalls(tokio::time::sleep(Duration::from_secs(30)))
        .await;
    call(
        &mut session,
        "Synchronize",
        wire::SynchronizeRequest::default(),
    )
    .await
    .unwrap()
    .unwrap();
    assert_eq!(plugin.0.borrow().len(), 1);
}

#[tokio::test]
async fn a_request_that_cannot_be_read_fails_and_keeps_the_connection() {
    let plugin = Recorder::default();
    let mut session = session(&plugin);
    let status = send(&mut session, "CreateContainer", vec![0xff; 3])
        .await
        .unwrap()
        .unwrap_err();
    assert!(
        status.code == 3 && status.message.contains("cannot read the runtime's request"),
        "{status:?}"
    );
}

#[tokio::test]
async fn a_validator_subscribes_only_where_the_runtime_knows_of_them() {
    let plugin = Recorder::default();
    let mut session = session(&plugin);
    for (version, want) in [
        ("1.7.24", false),
        ("v2.1.9", false),
        ("", false),
        ("v2.2.0", true),
        ("2.3.4+unknown", true),
        ("3.0.0", true),
    ] {
        let request = wire::ConfigureRequest {
            runtime_version: version.into(),
            ..configure(2000)
        };
        let answer = call(&mut session, "Configure", request)
            .await
            .unwrap()
            .unwrap();
        assert_eq!(
            wire::ConfigureResponse::decode(&*answer).unwrap().events & 0x2000 != 0,
            want,
            "{version}"
        );
    }
    assert!(
        call(&mut session, "ValidateContainerAdjustment", ())
            .await
            .unwrap()
            .unwrap()
            .is_empty()
    );
}

#[tokio::test]
async fn a_registration_is_broken_off_before_a_part_that_could_crash_the_runtime() {
    let objects = |kind: &str, count, bytes| {
        let object = |n| split::Object {
            id: format!("{kind}{n}"),
            pod: String::new(),
            bytes,
        };
        (0..count).map(object).collect()
    };
    for (pods_left, goes_on) in [(4, true), (3, false)] {
        let state = NodeState {
            pods: objects("p", 4 + pods_left, 1000),
            containers: [objects("c", 6, 1000), objects("large", 6, 960_000)].concat(),
            ..NodeState::default()
        };
        let plugin = Recorder(RefCell::default(), state);
        let mut session = session(&plugin);
        call(&mut session, "Configure", configure(2000))
            .await
            .unwrap()
            .unwrap();
        let pod = |n| Sandbox {
            id: format!("p{n}"),
            ..Sandbox::default()
        };
        let container = |n| Container {
            id: format!("c{n}"),
            ..Container::default()
        };
        let part = wire::SynchronizeRequest {
            pods: (0..4).map(pod).collect(),
            containers: (0..6).map(container).collect(),
            more: true,
        };
        let answer = call(&mut session, "Synchronize", part).await;
        assert_eq!(answer.is_ok(), goes_on, "{pods_left}");
    }
}
