//! Vectors as plain arrays, for any processor. They have AVX-512's shape, so testing this tier also tests the logic
//! of that one.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{SHIFTER, Simd, ZERO};

const LANES: usize = 16;
type F = [f32; LANES];
type I = [u32; LANES];

#[derive(Clone, Copy)]
pub(crate) struct Portable;

/// Defines methods that treat each lane `i` alike.
macro_rules! lanewise {
    ($i:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {
        $(#[inline]
        fn $name(self, $($argument: $kind),*) -> $result {
            let mut lanes = <$result>::default();
            count!($i in LANES => {
                lanes[$i] = $body;
            });
            lanes
        })*
    };
}

impl Simd for Portable {
    const LANES: usize = LANES;
    const WIDE_BYTE_SUMS: bool = true;
    const TILE_TOKENS: usize = 1;
    const TILES_IN_REGISTERS: bool = false;

    type F = F;
    type I = I;
    type Floats = Self;
    type Unpaired = Self;

    fn unpaired(self) -> Self {
        self
    }

    fn floats(self) -> Self {
        self
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! { i;
        fn add(a: F, b: F) -> F { a[i] + b[i] }
        fn sub(a: F, b: F) -> F { a[i] - b[i] }
        fn mul(a: F, b: F) -> F { a[i] * b[i] }
        fn div(a: F, b: F) -> F { a[i] / b[i] }
        fn mul_add(a: F, b: F, c: F) -> F { a[i] * b[i] + c[i] }
        fn mul_sub_from(a: F, b: F, c: F) -> F { c[i] - a[i] * b[i] }
        fn unshift(a: F, scale: F, _shifted_scale: F) -> F { (a[i] - SHIFTER) * scale[i] }
        fn max(a: F, b: F) -> F { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: F, b: F) -> F { if a[i] < b[i] { a[i] } else { b[i] } }
        fn add_int(a: I, b: I) -> I { a[i].wrapping_add(b[i]) }
        fn mul_int(a: I, b: I) -> I { a[i].wrapping_mul(b[i]) }
        fn and(a: I, b: I) -> I { a[i] & b[i] }
        fn or(a: I, b: I) -> I { a[i] | b[i] }
        fn xor(a: I, b: I) -> I { a[i] ^ b[i] }
        fn shl(a: I, bits: usize) -> I { a[i] << bits }
        fn shr(a: I, bits: usize) -> I { a[i] >> bits }
        fn shr_signed(a: I, bits: usize) -> I { (a[i] as i32 >> bits) as u32 }
        fn raise_low_bytes(a: I) -> I { a[i] << 8 & 0xff00_ff00 }
        fn int_to_float(a: I) -> F { a[i] as i32 as f32 }
        fn bits_to_float(a: I) -> F { f32::from_bits(a[i]) }
        fn float_to_bits(a: F) -> I { a[i].to_bits() }
    }

    #[inline]
    fn lower_signed_bytes(self, a: I) -> I {
        bytemuck::cast(bytemuck::cast::<_, [i16; 2 * LANES]>(a).map(|word| word >> 8))
    }

    #[inline(never)]
    fn pick_bytes(self, a: I, bytes: [u8; 4]) -> I {
        a.map(|lane| u32::from_le_bytes(bytes.map(|byte| if byte == ZERO { 0 } else { (lane >> (8 * byte)) as u8 })))
    }

    fn splat(self, value: f32) -> F {
        [value; LANES]
    }

    fn splat_int(self, value: u32) -> I {
        [value; LANES]
    }

    fn sum(self, a: F) -> f32 {
        a.iter().sum()
    }

    fn greatest(self, a: F) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], a: I) -> I {
        a.map(|lane| u32::from_le_bytes(lane.to_le_bytes().map(|byte| table[usize::from(byte & 15)])))
    }

    #[inline(never)]
    fn gather(self, table: &[[u8; 4]], a: I) -> I {
        a.map(|lane| u32::from_le_bytes(table[lane as usize & (table.len() - 1)]))
    }

    #[inline(never)]
    fn half_to_float(self, a: I) -> F {
        let mut floats = [0.0; LANES];
        a.map(|lane| f16::from_bits(lane as u16)).convert_to_f32_slice(&mut floats);
        floats
    }

    #[inline(never)]
    fn dot_bytes(self, sums: Option<I>, unsigned: I, signed: I) -> I {
        let even = |a: I| a.map(|lane| lane & 0x00ff_00ff);
        let sums = self.dot_words(sums, even(unsigned), self.lower_signed_bytes(self.raise_low_bytes(signed)));
        self.dot_words(Some(sums), even(self.shr(unsigned, 8)), self.lower_signed_bytes(signed))
    }

    fn widen(self, sums: I) -> I {
        sums
    }

    #[inline]
    fn dot_words(self, sums: Option<I>, a: I, b: I) -> I {
        let (a, b): ([i16; 2 * LANES], [i16; 2 * LANES]) = (bytemuck::cast(a), bytemuck::cast(b));
        let product = |word: usize| i32::from(a[word]) * i32::from(b[word]);
        self.add_int(sums.unwrap_or_default(), from_fn(|i| product(2 * i).wrapping_add(product(2 * i + 1)) as u32))
    }

    fn prefetch(self, _: *const u8) {}

    unsafe fn load(self, at: *const f32) -> F {
        // SAFETY: the caller vouches for the pointer, as in each access below.
        unsafe { at.cast::<F>().read_unaligned() }
    }

    unsafe fn load_f16(self, at: *const u16) -> F {
        // SAFETY: see `load`.
        self.half_to_float(unsafe { at.cast::<[u16; LANES]>().read_unaligned() }.map(u32::from))
    }

    unsafe fn load_bf16(self, at: *const u16) -> F {
        // SAFETY: see `load`.
        unsafe { at.cast::<[u16; LANES]>().read_unaligned() }.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    unsafe fn load_bytes(self, at: *const i8) -> I {
        // SAFETY: see `load`.
        unsafe { at.cast::<[i8; LANES]>().read() }.map(|byte| byte as u32)
    }

    unsafe fn store(self, at: *mut f32, a: F) {
        // SAFETY: see `load`.
        unsafe { at.cast::<F>().write_unaligned(a) }
    }

    unsafe fn store_f16(self, at: *mut u16, a: F) {
        // SAFETY: see `load`.
        unsafe { at.cast::<[f16; LANES]>().write_unaligned(a.map(f16::from_f32)) }
    }

    #[inline(never)]
    unsafe fn columns(self, at: *const u8, stride: usize, meanwhile: impl Fn(usize)) -> [I; 4] {
        (0..4).for_each(meanwhile);
        // SAFETY: see `load`.
        from_fn(|j| from_fn(|r| unsafe { at.add(r * stride + 4 * j).cast::<u32>().read_unaligned() }))
    }
}
