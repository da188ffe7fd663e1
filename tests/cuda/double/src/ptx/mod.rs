//! An interpreter of the PTX that NVRTC makes of candor's kernels, written from NVIDIA's "Parallel Thread Execution
//! ISA". An instruction that it does not know is an error when the module is loaded.
//!
//! `syntax` reads the text, and each instruction becomes a closure that acts on all the lanes of a warp: those of
//! `arithmetic`, `transfers` and `collectives`. `schedule` runs the blocks and the warps in turn, and `shared` watches
//! their shared memory for races.

mod arithmetic;
mod collectives;
mod registers;
mod schedule;
mod shared;
mod syntax;
#[cfg(test)]
mod tests;
mod transfers;

use crate::Result;
use registers::{Lanes, Mask, Place};
use schedule::{Block, Warp};
use syntax::{Entry, Operand, Statement};

pub struct Module {
    /// The least compute capability that runs it.
    pub target: usize,
    pub kernels: Vec<Kernel>,
}

pub struct Kernel {
    pub name: String,
    pub most_threads: u32,
    pub parameter_bytes: Vec<usize>,
    /// The size of each shared variable. None stands for the launch's dynamic memory.
    shared_bytes: Vec<Option<usize>>,
    /// How many registers of 32 and of 64 bits a thread has.
    registers: [usize; 2],
    code: Vec<Instruction>,
}

pub struct Launch {
    pub grid: [u32; 3],
    pub threads: u32,
    pub dynamic_bytes: usize,
    pub parameters: Vec<Vec<u8>>,
}

/// What an instruction does for the lanes in a mask.
type Step = Box<dyn Fn(&mut Warp, &mut Block, Mask) -> Result + Send + Sync>;

struct Instruction {
    /// A predicate, and the value for which the instruction runs.
    guard: Option<(Place, bool)>,
    action: Action,
    text: String,
}

enum Action {
    Lanewise(Step),
    /// All 32 lanes must come to it.
    Collective(Step),
    Branch(usize),
    /// With where the OR of a predicate over the block goes, and that predicate.
    Barrier(Option<(Place, Place)>),
    Exit,
}

impl Module {
    pub fn parse(text: &str, place_global: impl FnMut(&[u8]) -> u64) -> Result<Module> {
        let (target, entries) = syntax::parse(text, place_global)?;
        Ok(Module { target, kernels: entries.into_iter().map(Kernel::new).collect::<Result<_>>()? })
    }
}

impl Kernel {
    fn new(entry: Entry) -> Result<Kernel> {
        let (places, registers) = registers::allocate(&entry);
        let instruction = |statement: &Statement| {
            let parts = &statement.opcode.split('.').collect::<Vec<_>>()[..];
            let operands = Operands { list: &statement.operands, places: &places };
            let action = match (parts, operands.list) {
                (["bra"] | ["bra", "uni"], [Operand::Name(label)]) => {
                    entry.labels.get(label).copied().map(Action::Branch)
                }
                (["ret"], []) => Some(Action::Exit),
                (["bar", "sync"], [Operand::Number(0)]) => Some(Action::Barrier(None)),
                (["bar", "red", "or", "pred"], [_, Operand::Number(0), _]) => {
                    operands.flat().map(|[any, _, own]| Action::Barrier(Some((any, own))))
                }
                _ => (arithmetic::step(parts, operands).or_else(|| transfers::step(parts, operands)))
                    .map(Action::Lanewise)
                    .or_else(|| collectives::step(parts, operands).map(Action::Collective)),
            };
            let text = statement.text.clone();
            let action = action.ok_or_else(|| format!("{} has an unknown instruction: {text}", entry.name))?;
            Ok(Instruction { guard: statement.guard.map(|(id, wanted)| (places[id], wanted)), action, text })
        };
        let code = entry.statements.iter().map(instruction).collect::<Result<_>>()?;
        let Entry { name, most_threads, parameter_bytes, shared_bytes, .. } = entry;
        Ok(Kernel { name, most_threads, parameter_bytes, shared_bytes, registers, code })
    }

    pub fn static_shared_bytes(&self) -> usize {
        self.shared_bytes.iter().flatten().sum()
    }
}

/// An instruction's operands, with registers in their places. A method gives None if they have another form.
#[derive(Clone, Copy)]
struct Operands<'a> {
    list: &'a [Operand],
    places: &'a [Place],
}

#[derive(Clone, Copy)]
struct Address(Place, u64);

impl Address {
    #[inline(always)]
    fn read(self, warp: &Warp) -> Lanes<u64> {
        let base = warp.registers.read::<u64>(self.0);
        registers::each(|lane| base[lane].wrapping_add(self.1))
    }
}

impl Operands<'_> {
    fn place(self, operand: &Operand) -> Option<Place> {
        match operand {
            Operand::Register(id) => Some(self.places[*id]),
            Operand::Number(bits) => Some(Place::Constant(*bits)),
            _ => None,
        }
    }

    /// One operand, or those in its braces.
    fn vector(self, index: usize) -> Option<Vec<Place>> {
        match self.list.get(index)? {
            Operand::Vector(elements) => elements.iter().map(|element| self.place(element)).collect(),
            single => Some(vec![self.place(single)?]),
        }
    }

    /// All of them, as if there were no braces.
    fn flat<const N: usize>(self) -> Option<[Place; N]> {
        let vectors = (0..self.list.len()).map(|index| self.vector(index)).collect::<Option<Vec<_>>>()?;
        vectors.concat().try_into().ok()
    }

    fn address(self, index: usize) -> Option<Address> {
        match self.list.get(index)? {
            Operand::Address(base, offset) => Some(Address(self.place(base)?, *offset)),
            _ => None,
        }
    }
}
