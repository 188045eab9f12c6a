//! Tests that start their own daemons and disturb the node, and so run one at a time.

mod bad_config;
mod bare;
mod holds;
mod lag;
mod modes;
mod moving;
mod oversized;
mod upgrades;
mod wake;
