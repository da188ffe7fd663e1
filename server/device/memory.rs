//! A reading of a device's free memory, and where it comes from.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Memory {
    pub bytes: u64,
    pub measured_by: MeasuredBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum MeasuredBy {
    System,
    Cgroup,
    /// A GPU's free memory.
    Driver,
    /// An integrated GPU's memory, which is the host's.
    Shared,
    MemoryLimit,
    AssumeMemory,
    AssumeHostMemory,
}

impl Memory {
    /// The smaller of this and a limit.
    pub(crate) fn capped(self, limit: Option<u64>, measured_by: MeasuredBy) -> Self {
        limit.filter(|&limit| limit <= self.bytes).map_or(self, |bytes| Self { bytes, measured_by })
    }

    pub(crate) fn is_shared(self) -> bool {
        self.measured_by == MeasuredBy::Shared
    }
}

impl MeasuredBy {
    /// The flag that gave the figure, if it is not a measurement.
    pub(crate) fn assuming_flag(self) -> Option<&'static str> {
        match self {
            Self::AssumeMemory => Some("--assume-memory"),
            Self::AssumeHostMemory => Some("--assume-host-memory"),
            _ => None,
        }
    }
}

/// Words that follow "available".
impl fmt::Display for MeasuredBy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::System => "on the system",
            Self::Cgroup => "in the cgroup",
            Self::Driver => "on the card",
            Self::Shared => "in the memory that it shares with the host",
            Self::MemoryLimit => "under --memory-limit",
            Self::AssumeMemory => "by --assume-memory",
            Self::AssumeHostMemory => "by --assume-host-memory",
        })
    }
}
