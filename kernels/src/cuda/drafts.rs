//! Saving what drafts bring to an operation with a state, and putting it back.

use super::state::CudaState;
use crate::error::Result;
use crate::{Buffer, CacheId, Output};

impl CudaState {
    pub(super) fn save_drafts(&mut self, id: CacheId, x: Buffer) -> Result<()> {
        let (saved, from, to) = (self.drafts.find(id, x)?, self.source(x).0, self.scratch.drafts.start);
        for (floats, at) in saved.of_drafts(&self.batch) {
            self.queue.copy::<f32>(from.after::<f32>(floats.start), to.after::<f32>(at), floats.len())?;
        }
        Ok(())
    }

    pub(super) fn restore_drafts(&mut self, id: CacheId, x: Buffer) -> Result<()> {
        let (saved, from) = (self.drafts.find(id, x)?, self.scratch.drafts.start);
        let to = self.destination(Output::Set(x), saved.width)?.start;
        for (floats, at) in saved.of_accepted(&self.batch) {
            self.queue.copy::<f32>(from.after::<f32>(at), to.after::<f32>(floats.start), floats.len())?;
        }
        Ok(())
    }
}
