//! Why a back end cannot be made, or cannot run a batch.

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

pub(crate) type Result<T> = std::result::Result<T, DeviceError>;

/// Returns a [`DeviceError`] with a formatted message.
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::DeviceError(format!($($message)*))) };
}
pub(crate) use fail;
