//! The wall between the core, which is root, and the worker, which reads what tenants and their servers send.
//!
//! Each piece of work has a link of its own: one socket, for one pod and one provider. So no request names a pod. The
//! link that it arrives on says whose it is, and that link's [`root::Broker`] checks it against the pod's stored plan.
//! One more link carries what is the whole node's: the configuration, look-ups and the worker's signs of life.
//!
//! Here and in each provider, `root` is the half that runs in the core, and `worker` is the half behind the wall.

mod frames;
mod messages;
pub(crate) mod root;
pub(crate) mod worker;

#[cfg(test)]
mod tests;
