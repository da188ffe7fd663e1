//! Loads, stores, atomic operations and asynchronous copies.

use super::registers::{Place, Scalar, lanes_of};
use super::schedule::{Block, PendingCopy};
use super::shared::{ATOMIC, Accessor, SEVERAL};
use super::{Address, Operands, Step};
use crate::Result;
use crate::memory::POISON;

#[derive(Clone, Copy)]
enum StateSpace {
    Param,
    Global,
    Shared,
}

impl StateSpace {
    fn named(name: &str) -> Option<StateSpace> {
        [("param", Self::Param), ("global", Self::Global), ("shared", Self::Shared)]
            .into_iter()
            .find_map(|(own, space)| (own == name).then_some(space))
    }

    #[inline(always)]
    fn read<'a>(self, block: &'a mut Block, address: u64, len: usize, thread: Accessor) -> Result<&'a mut [u8]> {
        match self {
            StateSpace::Param => block.parameters.aligned(address, len),
            StateSpace::Global => block.global.aligned(address, len),
            StateSpace::Shared => block.shared.read(address, len, thread),
        }
    }

    #[inline(always)]
    fn write<'a>(self, block: &'a mut Block, address: u64, len: usize, thread: Accessor) -> Result<&'a mut [u8]> {
        match self {
            StateSpace::Param => Err("a kernel's parameters cannot be written".into()),
            StateSpace::Global => block.global.aligned(address, len),
            StateSpace::Shared => block.shared.write(address, len, thread),
        }
    }
}

pub fn step(parts: &[&str], o: Operands) -> Option<Step> {
    match parts {
        // A generic address is a global one, since no instruction here makes one of any other space.
        [direction @ ("ld" | "st"), kind] => step(&[direction, "global", kind], o),
        // Cache operators change no value here.
        [direction @ ("ld" | "st"), space, hints @ .., kind] => {
            hints.iter().all(|hint| ["nc", "cg", "v2", "v4"].contains(hint)).then_some(())?;
            let (space, stores) = (StateSpace::named(space)?, *direction == "st");
            let (values, address) = (o.vector(usize::from(stores))?, o.address(usize::from(!stores))?);
            let transfer = match *kind {
                "u8" => transfer::<u8>,
                "s8" => transfer::<i8>,
                "u16" => transfer::<u16>,
                "s16" => transfer::<i16>,
                "u32" | "f32" => transfer::<u32>,
                "s32" => transfer::<i32>,
                "u64" => transfer::<u64>,
                _ => return None,
            };
            transfer(stores, space, address, &values)
        }
        ["atom", space, "add", "u32"] => atomic(space, o, u32::wrapping_add),
        ["atom", space, "inc", "u32"] => atomic(space, o, |old, limit| if old >= limit { 0 } else { old + 1 }),
        // One block runs at a time, so every write is seen in order.
        ["membar", "gl"] => Some(Box::new(|_, _, _| Ok(()))),
        ["cp", "async", "cg", "shared", "global"] => start_copy(o),
        ["cp", "async", "wait_all"] => Some(Box::new(|warp, block, mask| {
            for copy in warp.copies.extract_if(.., |copy| mask >> (copy.thread % 32) & 1 != 0) {
                block.shared.write(copy.to, 16, copy.thread)?.copy_from_slice(&copy.bytes);
            }
            Ok(())
        })),
        _ => None,
    }
}

fn transfer<T: Scalar>(stores: bool, space: StateSpace, address: Address, values: &[Place]) -> Option<Step> {
    let either = |load: fn(_, _, _) -> Step, store| Some((if stores { store } else { load })(space, address, values));
    match values.len() {
        1 => either(load::<T, 1>, store::<T, 1>),
        2 => either(load::<T, 2>, store::<T, 2>),
        4 => either(load::<T, 4>, store::<T, 4>),
        _ => None,
    }
}

#[inline(always)]
pub fn from_bytes<T: Scalar>(bytes: &[u8]) -> T {
    let mut all = [0; 8];
    all[..size_of::<T>()].copy_from_slice(&bytes[..size_of::<T>()]);
    T::from_register(u64::from_le_bytes(all))
}

fn load<T: Scalar, const N: usize>(space: StateSpace, address: Address, to: &[Place]) -> Step {
    let to = to.to_vec();
    Box::new(move |warp, block, mask| {
        let addresses = address.read(warp);
        let part = |bytes: &[u8], index: usize| from_bytes::<T>(&bytes[index * size_of::<T>()..]);
        // Lanes often read one value together, and always so from parameters.
        if mask.count_ones() > 1 && addresses.iter().fold(0, |differ, own| differ | (own ^ addresses[0])) == 0 {
            let bytes = space.read(block, addresses[0], N * size_of::<T>(), SEVERAL)?;
            (0..N).for_each(|index| warp.registers.write(to[index], mask, &[part(bytes, index); 32]));
            return Ok(());
        }
        let mut values = [[T::default(); 32]; N];
        for lane in lanes_of(mask) {
            let bytes = space.read(block, addresses[lane], N * size_of::<T>(), warp.thread(lane))?;
            (0..N).for_each(|index| values[index][lane] = part(bytes, index));
        }
        (0..N).for_each(|index| warp.registers.write(to[index], mask, &values[index]));
        Ok(())
    })
}

fn store<T: Scalar, const N: usize>(space: StateSpace, address: Address, from: &[Place]) -> Step {
    let from: [Place; N] = std::array::from_fn(|index| from[index]);
    Box::new(move |warp, block, mask| {
        let (addresses, values) = (address.read(warp), from.map(|place| warp.registers.read::<T>(place)));
        for lane in lanes_of(mask) {
            let bytes = space.write(block, addresses[lane], N * size_of::<T>(), warp.thread(lane))?;
            for (bytes, values) in bytes.chunks_exact_mut(size_of::<T>()).zip(&values) {
                bytes.copy_from_slice(&values[lane].to_register().to_le_bytes()[..size_of::<T>()]);
            }
        }
        Ok(())
    })
}

fn atomic(space: &str, o: Operands, update: fn(u32, u32) -> u32) -> Option<Step> {
    let (space, to, address, operand) = (StateSpace::named(space)?, o.vector(0)?[0], o.address(1)?, o.vector(2)?[0]);
    Some(Box::new(move |warp, block, mask| {
        let (addresses, operands, mut old) = (address.read(warp), warp.registers.read(operand), [0; 32]);
        for lane in lanes_of(mask) {
            let bytes = space.write(block, addresses[lane], 4, ATOMIC)?;
            old[lane] = from_bytes(bytes);
            bytes.copy_from_slice(&update(old[lane], operands[lane]).to_le_bytes());
        }
        warp.registers.write(to, mask, &old);
        Ok(())
    }))
}

/// Copies up to 16 bytes and fills the rest with zeros. They arrive only when the thread waits for them, and until then
/// their place holds poison.
fn start_copy(o: Operands) -> Option<Step> {
    let (to, from, Place::Constant(16), len) = (o.address(0)?, o.address(1)?, o.vector(2)?[0], o.vector(3)?[0]) else {
        return None;
    };
    Some(Box::new(move |warp, block, mask| {
        let (to, from, lens) = (to.read(warp), from.read(warp), warp.registers.read::<u32>(len));
        for lane in lanes_of(mask) {
            let (mut copy, len) = (PendingCopy { thread: warp.thread(lane), to: to[lane], bytes: [0; 16] }, lens[lane]);
            if len > 0 {
                copy.bytes[..len as usize].copy_from_slice(&block.global.aligned(from[lane], 16)?[..len as usize]);
            }
            block.shared.write(copy.to, 16, copy.thread)?.fill(POISON);
            warp.copies.push(copy);
        }
        Ok(())
    }))
}
