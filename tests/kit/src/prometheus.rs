//! A real Prometheus on the node.

use std::fs;

use serde_json::Value;

use crate::node::FOLDER;
use crate::peers::Program;
use crate::{api, tools};

const ADDRESS: &str = "127.0.0.1:9090";

/// Dropping it kills it.
pub struct Prometheus {
    _program: Program,
}

impl Prometheus {
    pub fn start(config: &Value) -> Self {
        let file = format!("{FOLDER}/prometheus.json");
        fs::write(&file, config.to_string()).unwrap();
        let flags = format!(
            "--config.file={file} --web.listen-address={ADDRESS} --storage.tsdb.path=/run/prometheus"
        );
        let program = tools::prometheus().unwrap();
        let folder = program.parent().unwrap();
        Self {
            _program: Program::start_from(folder, "prometheus", &flags, &[]),
        }
    }

    /// The whole answer, or null while there is none.
    pub fn query(&self, expression: &str) -> Value {
        let escaped: String = form_urlencoded::byte_serialize(expression.as_bytes()).collect();
        let url = format!("http://{ADDRESS}/api/v1/query?query={escaped}");
        let (_, answer) = api::http("GET", &url, ("accept", "*/*"), None);
        serde_json::from_str(&answer).unwrap_or_default()
    }
}
