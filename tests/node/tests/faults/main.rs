//! The gate, and the loss of the daemon, containerd or the API server. The tests run one at a time.

mod gate;
mod healing;
mod large;
mod lost;
mod outages;
