//! A warp's registers, each of which holds a value for every lane.

use std::mem::MaybeUninit;

use super::syntax::{Entry, Operand};

pub type Lanes<T> = [T; 32];
/// A bit for each lane.
pub type Mask = u32;

/// `array::from_fn`, in a form that is always inlined, and so vectorized.
#[inline(always)]
pub fn each<T: Copy>(value: impl Fn(usize) -> T) -> Lanes<T> {
    let mut values = [MaybeUninit::uninit(); 32];
    for (lane, place) in values.iter_mut().enumerate() {
        place.write(value(lane));
    }
    // SAFETY: every lane has been written.
    unsafe { values.as_ptr().cast::<Lanes<T>>().read() }
}

pub fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < 32).then_some(lane)
    })
}

/// A type that instructions take a register's bits to have. A register that is wider is cut short when it is read, and
/// filled with zeros or the sign when it is written.
pub trait Scalar: Copy + Default + PartialOrd + Send + Sync + 'static {
    fn from_register(bits: u64) -> Self;
    fn to_register(self) -> u64;
}

macro_rules! scalars {
    ($($kind:ty: $from:expr, $to:expr;)*) => {$(
        impl Scalar for $kind {
            #[inline(always)]
            fn from_register(bits: u64) -> Self { $from(bits) }
            #[inline(always)]
            fn to_register(self) -> u64 { $to(self) }
        }
    )*};
    ($($integer:ty),*) => { scalars! { $($integer: |bits| bits as $integer, |value| value as u64;)* } };
}

scalars!(u8, i8, u16, i16, u32, i32, u64, i64);
scalars! {
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    bool: |bits| bits as u32 != 0, u64::from;
}

#[derive(Clone, Copy)]
pub enum Place {
    /// A register of up to 32 bits, or a predicate.
    Narrow(usize),
    Wide(usize),
    Constant(u64),
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheAligned<T>(Lanes<T>);

pub struct RegisterFile {
    narrow: Vec<CacheAligned<u32>>,
    wide: Vec<CacheAligned<u64>>,
}

impl RegisterFile {
    pub fn new([narrow, wide]: [usize; 2]) -> RegisterFile {
        RegisterFile { narrow: vec![CacheAligned([!0; 32]); narrow], wide: vec![CacheAligned([!0; 32]); wide] }
    }

    #[inline(always)]
    pub fn read<T: Scalar>(&self, place: Place) -> Lanes<T> {
        match place {
            Place::Narrow(slot) => each(|lane| T::from_register(self.narrow[slot].0[lane].into())),
            Place::Wide(slot) => each(|lane| T::from_register(self.wide[slot].0[lane])),
            Place::Constant(bits) => [T::from_register(bits); 32],
        }
    }

    #[inline(always)]
    pub fn write<T: Scalar>(&mut self, place: Place, mask: Mask, values: &Lanes<T>) {
        #[inline(always)]
        fn blend<W: Scalar>(old: &mut Lanes<W>, mask: Mask, new: Lanes<W>) {
            *old =
                if mask == !0 { new } else { each(|lane| if mask >> lane & 1 != 0 { new[lane] } else { old[lane] }) };
        }
        match place {
            Place::Narrow(slot) => {
                blend(&mut self.narrow[slot].0, mask, each(|lane| values[lane].to_register() as u32))
            }
            Place::Wide(slot) => blend(&mut self.wide[slot].0, mask, each(|lane| values[lane].to_register())),
            Place::Constant(_) => panic!("an instruction writes to a constant"),
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn mask(&self, predicate: Place) -> Mask {
        let values = self.read::<u32>(predicate);
        (0..32).fold(0, |mask, lane| mask | Mask::from(values[lane] != 0) << lane)
    }
}

fn registers_in(operand: &Operand) -> Vec<usize> {
    match operand {
        Operand::Register(id) => vec![*id],
        Operand::Vector(elements) => elements.iter().flat_map(registers_in).collect(),
        Operand::Address(base, _) => registers_in(base),
        Operand::Number(_) | Operand::Name(_) => Vec::new(),
    }
}

/// Each register's place, and how many narrow and wide places there are.
///
/// PTX names a new register for every result, which is too many for the host's cache. So a register that is set and
/// then used within one run of straight code gives up its place after its last use.
pub fn allocate(entry: &Entry) -> (Vec<Place>, [usize; 2]) {
    let mut starts_run = vec![false; entry.statements.len() + 1];
    entry.labels.values().for_each(|at| starts_run[*at] = true);
    // For each register, the run that it is confined to if any, and its first and last statements.
    let (mut lives, mut run) = (vec![None; entry.wide.len()], 0);
    for (at, statement) in entry.statements.iter().enumerate() {
        run += usize::from(starts_run[at]);
        let guard = statement.guard.map(|(id, _)| Operand::Register(id));
        // In reverse, so that sources come before the destination.
        for (index, operand) in statement.operands.iter().chain(&guard).collect::<Vec<_>>().iter().enumerate().rev() {
            let sets = index == 0 && guard.is_none() && !matches!(operand, Operand::Address(..));
            for id in registers_in(operand) {
                let (confined, first, _) = lives[id].unwrap_or((sets.then_some(run), at, at));
                lives[id] = Some((confined.filter(|own| *own == run), first, at));
            }
        }
    }
    let mut order: Vec<_> = lives.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?))).collect();
    order.sort_by_key(|(_, (_, first, _))| *first);
    // For each place, the last statement that needs it.
    let (mut places, mut busy) = (vec![Place::Constant(0); entry.wide.len()], [Vec::new(), Vec::new()]);
    for (id, (confined, first, last)) in order {
        let busy = &mut busy[usize::from(entry.wide[id])];
        let slot = confined.and_then(|_| busy.iter().position(|until| *until < first)).unwrap_or(busy.len());
        busy.resize(busy.len().max(slot + 1), 0);
        busy[slot] = if confined.is_some() { last } else { usize::MAX };
        places[id] = if entry.wide[id] { Place::Wide(slot) } else { Place::Narrow(slot) };
    }
    (places, busy.map(|busy| busy.len()))
}
