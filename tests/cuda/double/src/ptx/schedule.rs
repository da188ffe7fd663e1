//! Runs a launch: one block at a time, and in a block one warp at a time, from barrier to barrier.

use super::registers::{Mask, Place, RegisterFile};
use super::shared::{Accessor, SharedMemory};
use super::{Action, Kernel, Launch};
use crate::Result;
use crate::memory::{AddressSpace, GlobalMemory, SmallSpace};

pub struct Block<'a> {
    pub index: [u32; 3],
    pub grid: [u32; 3],
    pub threads: u32,
    pub parameters: SmallSpace<u8>,
    pub shared: SharedMemory,
    pub global: &'a mut GlobalMemory,
}

pub struct Warp {
    index: u16,
    pub registers: RegisterFile,
    pub copies: Vec<PendingCopy>,
    /// Where its lanes are. No two paths are at one instruction, and lanes that have exited are in none.
    paths: Vec<(usize, Mask)>,
}

pub struct PendingCopy {
    pub thread: Accessor,
    pub to: u64,
    pub bytes: [u8; 16],
}

impl Kernel {
    /// The two lowest bits of `order` choose the direction in which blocks and warps are taken.
    pub fn run(&self, launch: &Launch, global: &mut GlobalMemory, order: usize) -> Result {
        let Launch { grid, threads, dynamic_bytes, .. } = *launch;
        let sizes: Vec<_> = self.shared_bytes.iter().map(|bytes| bytes.unwrap_or(dynamic_bytes)).collect();
        let (parameters, shared) = (AddressSpace(launch.parameters.clone()), SharedMemory::new(&sizes));
        let mut block = Block { index: [0; 3], grid, threads, parameters, shared, global };
        let warp = |index| Warp { index, registers: RegisterFile::new(self.registers), copies: vec![], paths: vec![] };
        let mut warps: Vec<_> = (0..threads as u16 / 32).map(warp).collect();
        if order & 2 != 0 {
            warps.reverse();
        }
        let blocks = grid.iter().product();
        for turn in 0..blocks {
            let at = if order & 1 == 0 { turn } else { blocks - 1 - turn };
            block.index = [at % grid[0], at / grid[0] % grid[1], at / grid[0] / grid[1]];
            let outcome = self.run_block(&mut block, &mut warps);
            outcome.map_err(|why| format!("in {}, block {:?}, {why}", self.name, block.index))?;
            warps.reverse();
        }
        Ok(())
    }

    fn run_block(&self, block: &mut Block, warps: &mut [Warp]) -> Result {
        block.shared.start_block();
        for warp in warps.iter_mut() {
            warp.copies.clear();
            warp.paths.push((0, !0));
        }
        loop {
            for warp in warps.iter_mut() {
                self.run_warp(block, warp)?;
            }
            if warps.iter().all(|warp| warp.paths.is_empty()) {
                return Ok(());
            }
            let reduction = |warp: &Warp| -> Option<(Place, Place)> {
                let Action::Barrier(reduction) = self.code[warp.paths.first()?.0].action else { return None };
                reduction
            };
            let holds =
                |warp: &Warp| reduction(warp).is_some_and(|(_, own)| warp.registers.mask(own) & warp.paths[0].1 != 0);
            let any = warps.iter().any(holds);
            for warp in warps.iter_mut().filter(|warp| !warp.paths.is_empty()) {
                if let Some((to, _)) = reduction(warp) {
                    warp.registers.write(to, warp.paths[0].1, &[any; 32]);
                }
                warp.paths[0].0 += 1;
            }
            block.shared.pass_barrier();
        }
    }

    /// Until its lanes have exited or are all at one barrier.
    ///
    /// The path that is furthest behind runs first, so that those which have parted meet again. A path waits at a
    /// collective instruction for the other lanes.
    fn run_warp(&self, block: &mut Block, warp: &mut Warp) -> Result {
        let waits = |(at, lanes): (usize, Mask)| match self.code[at].action {
            Action::Barrier(_) => true,
            Action::Collective(_) => lanes != !0,
            _ => false,
        };
        while let Some(index) = warp.paths.iter().position(|path| !waits(*path)) {
            let (mut at, mut lanes) = warp.paths.remove(index);
            let meeting = warp.paths.get(index).map_or(usize::MAX, |next| next.0);
            while at < meeting && lanes != 0 {
                let instruction = &self.code[at];
                let mask = match instruction.guard {
                    Some((predicate, wanted)) => lanes & (warp.registers.mask(predicate) ^ if wanted { 0 } else { !0 }),
                    None => lanes,
                };
                match &instruction.action {
                    Action::Barrier(_) => break,
                    Action::Collective(_) if lanes != !0 => break,
                    Action::Lanewise(step) | Action::Collective(step) => {
                        step(warp, block, mask).map_err(|why| self.blame(warp, at, &why))?;
                    }
                    Action::Branch(target) if mask == lanes => {
                        at = *target;
                        continue;
                    }
                    Action::Branch(target) if mask != 0 => {
                        warp.join(*target, mask);
                        (at, lanes) = (at + 1, lanes & !mask);
                        break;
                    }
                    Action::Branch(_) => (),
                    Action::Exit => lanes &= !mask,
                }
                at += 1;
            }
            warp.join(at, lanes);
        }
        match warp.paths[..] {
            [] => Ok(()),
            [(at, _)] if matches!(self.code[at].action, Action::Barrier(_)) => Ok(()),
            [(at, lanes), ..] => Err(self.blame(warp, at, &format!("only the lanes {lanes:#010x} came to it"))),
        }
    }

    fn blame(&self, warp: &Warp, at: usize, why: &str) -> String {
        format!("warp {}, at `{}`: {why}", warp.index, self.code[at].text)
    }
}

impl Warp {
    #[inline(always)]
    pub fn thread(&self, lane: usize) -> Accessor {
        32 * self.index + lane as u16
    }

    fn join(&mut self, at: usize, lanes: Mask) {
        match self.paths.binary_search_by_key(&at, |path| path.0) {
            Ok(index) => self.paths[index].1 |= lanes,
            Err(index) if lanes != 0 => self.paths.insert(index, (at, lanes)),
            Err(_) => (),
        }
    }
}
