//! Tests that start their own daemons, and do not depend on containerd's version. They run one at a time.

mod agent;
mod budgets;
mod credentials;
mod providers;
mod sandboxes;
mod secrets;
mod vault_faults;
