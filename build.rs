//! On Linux, this sets `cfg(node)`, which brings in the parts that run on a node, and generates the messages in `proto/`.
//! It needs no `protoc`.

/// These can hold a container's environment or command, or a registry's password. With no `Debug`, they cannot be logged by accident.
const WITH_SECRETS: [&str; 17] = [
    ".nri.Request",
    ".nri.Response",
    ".nri.SynchronizeRequest",
    ".nri.Subject",
    ".nri.EncodedSubject",
    ".nri.StateChange",
    ".nri.CreateContainerResponse",
    ".nri.Sandbox",
    ".nri.Container",
    ".nri.Adjustment",
    ".nri.Variable",
    ".cri.ListWholeSandboxesResponse",
    ".cri.WholeSandbox",
    ".cri.ContainerStatusResponse",
    ".cri.RuntimeStatusResponse",
    ".cri.ExecSyncRequest",
    ".cri.ImageStatusResponse",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rustc-check-cfg=cfg(node, tokio_unstable)");
    if std::env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    println!("cargo::rustc-cfg=node");
    let files = ["ttrpc.proto", "nri.proto", "cri.proto", "health.proto"];
    let descriptors = protox::compile(files, ["proto"])?;
    prost_build::Config::new()
        .btree_map(["."])
        // So that a large Synchronize is not copied.
        .bytes([".nri.Request.payload", ".nri.EncodedSubject.container"])
        .skip_debug(WITH_SECRETS)
        .compile_fds(descriptors)?;
    keep_from_being_copy()
}

/// Version 0.1.0 released these two without `Copy`, and prost has no option to leave it out.
fn keep_from_being_copy() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::path::Path::new(&std::env::var("OUT_DIR")?).join("nri.rs");
    let mut code = std::fs::read_to_string(&path)?;
    for name in ["ConfigureResponse", "SynchronizeResponse"] {
        let rest = format!("PartialEq, Eq, Hash, ::prost::Message)]\npub struct {name} ");
        code = code.replace(&format!("Copy, {rest}"), &rest);
    }
    Ok(std::fs::write(path, code)?)
}
