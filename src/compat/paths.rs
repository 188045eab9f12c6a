//! The modules that were at the crate's root.

pub mod bucket {
    pub use crate::model::bucket::Bucket;
}

pub mod cluster {
    pub use crate::clients::cluster::{Cluster, Refusal, Token, audience_rule};

    pub mod watch {
        pub use crate::clients::cluster::watch::Change;
    }
}

pub mod config {
    pub use crate::model::config::{
        Address, Aws, Azure, AzureTokenPath, Cloud, Config, DefaultTemplate, ExitCode, FailClosed,
        Mode, Namespaces, Nri, Sidecars, Span, Tokens, Vault, load, parse,
    };
}

pub mod cri {
    pub use crate::clients::cri::{Cri, Details, Observed, Run, State, version_numbers};
}

pub mod explain {
    pub use crate::compat::explain::{Explained, Report, explain};
    pub use crate::tools::explain::report::{Gets, Role};

    pub mod manifests {
        pub use crate::tools::explain::manifests::{Manifests, Workload};
    }
}

pub mod files {
    pub use crate::host::files::{
        Access, FileAttributes as Marks, remove, replace_durably, set_attributes as mark, stage,
    };
}

pub mod identity {
    pub use crate::compat::identity::{Grant, Plan, Provider};
    pub use crate::model::pod::OPT_IN;
    pub use crate::providers::plan::{Injection, Mount, checked};

    pub mod aws {
        pub use crate::providers::aws::plan::{
            AUDIENCE, EXPIRATION, POD_IDENTITY_LABEL, REGIONAL, ROLE, ROLE_VARIABLE, SKIP,
            SKIP_LABEL, TOKEN_VARIABLE, is_skipped,
        };
    }

    pub mod azure {
        pub use crate::providers::azure::plan::{
            BINDING, CLIENT_ID, EXPIRATION, PROXY, PROXY_PORT, SKIP, TENANT_ID, TOKEN_VARIABLE, USE,
        };
    }

    pub mod keep {
        pub use crate::providers::keep::{
            PodTask as Keeper, Progress, Retry, WAITING_POD_RETRY as WAITING,
        };
    }

    pub mod token {
        pub use crate::providers::token::{Life, TokenFile as Spec};
    }
}

pub mod limits {
    use crate::model::limits as current;
    pub use crate::model::limits::{
        CONTAINERS, METADATA_BODY_BYTES, METADATA_CONNECTIONS, METADATA_HEADER_BYTES,
        METADATA_HEADER_TIME, METADATA_TOKENS, RENDER_CPU_SECONDS, RENDER_MEMORY_BYTES,
        RENDER_TIME, STOP_WAIT, TEMPLATE_BRANCHES, TEMPLATE_BYTES, VALUE_BYTES, VAULT_BYTES,
        VAULT_FILES, VAULT_FOLDERS, VAULT_INTERVAL, VAULT_REQUESTS, VAULT_VOLUME_BYTES,
        VAULT_VOLUME_INODES,
    };

    const fn pair(rate: crate::model::bucket::Rate) -> (f64, f64) {
        (rate.per_second, rate.burst)
    }

    pub const RENDER_SHARE: (f64, f64) = pair(current::RENDER_SHARE);
    pub const METADATA_RATE: (f64, f64) = pair(current::METADATA_RATE);
    pub const EXCHANGE_RATE: (f64, f64) = pair(current::EXCHANGE_RATE);
}

pub mod metadata {
    pub use crate::compat::keepers::keep_endpoint as keep;
    pub use crate::model::sandbox::Network;
    pub use crate::providers::azure::plan::EndpointSettings as Spec;

    pub mod entra {
        pub use crate::providers::azure::worker::entra::{Entra, Failure, Issued};
    }

    pub mod route {
        pub use crate::providers::azure::worker::route::{Route, route};
    }
}

pub mod net {
    pub use crate::clients::http::{connect_in, exchange};
}

pub mod nri {
    pub use crate::clients::nri::{
        Adjustment, Container, Event, Plugin, Sandbox, mux, serve, wire,
    };
}

pub mod pod {
    pub use crate::model::pod::{
        Container, Exec, ExitCodes, Hook, HttpGet, KRUISE_SIDECAR, Lifecycle, Meta, OWN_POD, Pairs,
        Pod, PodSpec as Spec, Port, Projected, ProjectedToken, RestartPolicy, RestartRule,
        Security, ServiceAccount, Sleep, Source, Status, Variable, Volume, VolumeMount, is_on,
    };
}

pub mod setup {
    pub use crate::tools::setup::{Setup, user_data};
}

pub mod store {
    pub use crate::host::store::{Folder, Store, is_tmpfs};
}

pub mod text {
    pub use crate::model::text::{boolean, clip, duration, matches, names, nearest, quote};
}

pub mod time {
    pub use crate::model::time::{Backoff, Moment};
}

pub mod tls {
    pub use crate::clients::tls::{Reloading, Trust, body, cause, client, config, read};
}

pub mod vault {
    pub mod annotations {
        pub use crate::providers::vault::annotations::{
            Annotations, INJECT, KNOWN, PREFIX, STATUS,
        };
    }

    pub mod client {
        pub use crate::providers::vault::worker::client::{Client, parse};
        pub use crate::providers::vault::worker::connections::Connections;
        pub use crate::providers::vault::worker::failure::{Denied, denial, without_details};
    }

    pub mod keeper {
        pub use crate::compat::keepers::Vault;
    }

    pub mod lease {
        pub use crate::providers::vault::worker::lease::Lease;
    }

    pub mod plan {
        pub use crate::compat::identity::vault_plan as plan;
        pub use crate::providers::vault::paths::{clean, mode};
        pub use crate::providers::vault::secrets::{
            Place, SecretFile, Secrets as Spec, Target, VOLUME,
        };
    }

    pub mod renderer {
        pub use crate::providers::vault::renderer::{Overrun, Renderer, SUBCOMMAND, child};
    }

    pub mod session {
        pub use crate::providers::vault::worker::session::{Held, Login, Session};

        pub const RECORD: &str = crate::providers::vault::messages::Record::Session.name();
    }

    pub mod template {
        pub use crate::providers::vault::template::{
            Bytes, Call, ExtraFile, Job, Output, Rendered, Template, Verb, check, render,
        };
    }

    pub mod volume {
        pub use crate::providers::vault::root::volume::{Volume, mount, unmount};
    }
}

pub mod yaml {
    pub use crate::model::yaml::{Document, child, read};
}
