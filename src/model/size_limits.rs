/// A container's bytes in NRI's messages. Nine of this size fit in one message, with which NRI cannot crash.
pub(crate) const SAFE_CONTAINER_BYTES: usize = 440 << 10;
/// Bytes that Bookend adds to a container of any size. Nine still fit.
pub(crate) const INJECTION_ALLOWANCE: usize = 12 << 10;
/// Bytes of a pod's refused containers that are remembered, in order to wake kubelet for them.
pub(crate) const REFUSED_BYTES: usize = 256 << 10;
