//! Why a model cannot be loaded or run.

use crate::gguf::GgufError;

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error(transparent)]
    File(#[from] GgufError),
    #[error(transparent)]
    Device(#[from] candor_kernels::DeviceError),
    /// The model, or what is asked of it, is not something that candor runs.
    #[error("{0}")]
    Refused(String),
}

pub(crate) type Result<T> = std::result::Result<T, ModelError>;

/// Returns a [`ModelError::Refused`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::ModelError::Refused(format!($($message)*))) };
}
pub(crate) use refuse;
