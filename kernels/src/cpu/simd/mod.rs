//! The vector instructions that kernels are written in. Each tier supplies them in one short file.
//!
//! A value of a [`Simd`] type exists only if the CPU has its instructions, which makes its methods safe to call.
//! They become single instructions only inside `vectorized!`, so every function between that and them is
//! `#[inline(always)]`, closures included.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;

/// The bytes in a cache line.
pub(super) const LINE: usize = 64;
/// For [`Simd::pick_bytes`].
pub(super) const ZERO: u8 = 0x80;
/// Floats near this one are a whole number apart, so adding to it and adding to its bits are the same thing.
pub(super) const SHIFTER: f32 = 12_582_912.0;

pub(super) trait Simd: Copy + Send + Sync + 'static {
    /// The 32-bit lanes in a vector: 8 or 16.
    const LANES: usize;
    /// Whether [`Simd::dot_bytes`] sums into whole lanes, and so cannot overflow.
    const WIDE_BYTE_SUMS: bool;
    /// Whether [`Simd::dot_bytes`] takes codes as signed, so that those of a whole byte have their zero at 0.
    const SIGNED_CODES: bool = false;
    /// Whether a panel's tokens are multiplied two at a time, by [`Simd::dot_pairs`].
    const PAIRS_TOKENS: bool = false;
    /// Whether [`Simd::dot_words`] multiplies more numbers in a given time than [`Simd::mul_add`].
    const FAST_WORDS: bool = false;
    /// The most tokens that a matmul's tile takes at once: up to six.
    const TILE_TOKENS: usize = 6;
    /// Whether a tile's sums fit in registers, which makes it pay to compile a kernel for each size of tile.
    const TILES_IN_REGISTERS: bool = true;

    type F: Copy + Sync;
    type I: Copy + Sync;
    /// The tier whose code serves where no integers are multiplied, so that such code is not compiled twice.
    type Floats: Simd;
    /// The same for matmuls that go through no panel.
    type Unpaired: Simd;

    fn floats(self) -> Self::Floats;
    fn unpaired(self) -> Self::Unpaired;

    /// Runs `kernel` as a function of its own, compiled for these instructions.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a · b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `c - a · b`.
    fn mul_sub_from(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn sum(self, a: Self::F) -> f32;
    fn greatest(self, a: Self::F) -> f32;

    fn splat_int(self, value: u32) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, bits: usize) -> Self::I;
    fn shr(self, a: Self::I, bits: usize) -> Self::I;
    fn shr_signed(self, a: Self::I, bits: usize) -> Self::I;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: [u8; 16], a: Self::I) -> Self::I;
    /// Replaces each lane with an entry of `table`, whose length is a power of two. Higher bits of the lane are ignored.
    fn gather(self, table: &[[u8; 4]], a: Self::I) -> Self::I;
    /// Moves the low byte of each 16-bit word to its high byte, and clears the low one.
    fn raise_low_bytes(self, a: Self::I) -> Self::I;
    /// Replaces each 16-bit word with its high byte, signed.
    fn lower_signed_bytes(self, a: Self::I) -> Self::I;
    /// Makes each lane from these of its own bytes, or from [`ZERO`].
    fn pick_bytes(self, a: Self::I, bytes: [u8; 4]) -> Self::I;

    fn int_to_float(self, a: Self::I) -> Self::F;
    /// Reads the low 16 bits of each lane as an `f16`.
    fn half_to_float(self, a: Self::I) -> Self::F;
    fn bits_to_float(self, a: Self::I) -> Self::F;
    fn float_to_bits(self, a: Self::F) -> Self::I;

    /// A token's four signed bytes, as [`Simd::dot_bytes`] takes them.
    #[inline(always)]
    fn four_bytes(self, bytes: u32) -> Self::I {
        self.splat_int(bytes)
    }
    /// Adds the four products of each lane's unsigned `codes` and those bytes to `sums`. Without `WIDE_BYTE_SUMS`, a
    /// lane holds two 16-bit sums, which the caller must keep from overflowing.
    fn dot_bytes(self, sums: Option<Self::I>, codes: Self::I, four: Self::I) -> Self::I;
    /// Turns what `dot_bytes` gave into one 32-bit sum a lane.
    fn widen(self, sums: Self::I) -> Self::I;
    /// Adds the two products of each lane's signed 16-bit words to `sums`.
    fn dot_words(self, sums: Option<Self::I>, a: Self::I, b: Self::I) -> Self::I;

    /// With `FAST_WORDS`: the greater of each two signed 16-bit words.
    #[inline(always)]
    fn max_words(self, _a: Self::I, _b: Self::I) -> Self::I {
        unreachable!("the tier attends in floats")
    }
    /// The low 16 bits of each lane of `low`, and above them those of `high`.
    #[inline(always)]
    fn join_words(self, low: Self::I, high: Self::I) -> Self::I {
        self.or(self.and(low, self.splat_int(0xffff)), self.shl(high, 16))
    }

    /// With `PAIRS_TOKENS`: regroups two vectors of four codes a row, so that each has all eight of half the rows.
    #[inline(always)]
    fn pair_codes(self, codes: [Self::I; 2]) -> [Self::I; 2] {
        codes
    }
    #[inline(always)]
    fn unpair_codes(self, codes: [Self::I; 2]) -> [Self::I; 2] {
        codes
    }
    /// Adds the products of one such vector with eight bytes of each of two tokens.
    #[inline(always)]
    fn dot_pairs(self, _sums: Option<Self::I>, _codes: Self::I, _eights: [u64; 2]) -> Self::I {
        unreachable!("the tier does not pair tokens")
    }
    /// Turns the sums of both such vectors into each token's.
    #[inline(always)]
    fn unpair_sums(self, sums: [Self::I; 2]) -> [Self::I; 2] {
        sums
    }

    /// A hint to bring a line as far as the second-level cache, which keeps more fetches in flight than the first.
    /// `at` may point anywhere.
    fn prefetch(self, at: *const u8);

    /// # Safety
    /// Here and below: the pointer is valid for `LANES` values. It need not be aligned.
    unsafe fn load(self, at: *const f32) -> Self::F;
    unsafe fn load_f16(self, at: *const u16) -> Self::F;
    unsafe fn load_bf16(self, at: *const u16) -> Self::F;
    /// A lane for each.
    unsafe fn load_bytes(self, at: *const i8) -> Self::I;
    unsafe fn store(self, at: *mut f32, a: Self::F);
    unsafe fn store_f16(self, at: *mut u16, a: Self::F);

    /// Transposes 16 bytes of each of `LANES` rows: lane `r` of vector `j` is bytes `4j..4j + 4` of row `r`.
    /// `meanwhile` is called before each quarter of the loads, with its number.
    ///
    /// # Safety
    /// `at + r · stride` is valid for 16 bytes, for every lane `r`.
    unsafe fn columns(self, at: *const u8, stride: usize, meanwhile: impl Fn(usize)) -> [Self::I; 4];

    /// `(a - SHIFTER) · scale` with one rounding, given `-SHIFTER · scale`.
    #[inline(always)]
    fn unshift(self, a: Self::F, scale: Self::F, shifted_scale: Self::F) -> Self::F {
        self.mul_add(a, scale, shifted_scale)
    }

    /// `2^x`, with `x` taken to be within ±60 so that no product with it is denormal. The error is under 3e-7.
    #[inline(always)]
    fn exp2(self, x: Self::F) -> Self::F {
        let shifter = self.splat(SHIFTER);
        let x = self.min(self.splat(60.0), self.max(self.splat(-60.0), x));
        let shifted = self.add(x, shifter);
        let rest = self.sub(x, self.sub(shifted, shifter));
        let mut power = self.splat(1.327_647_2e-3);
        for coefficient in [9.675_541e-3, 5.550_713_3e-2, 0.240_221_2, 0.693_146_97, 1.000_000_1] {
            power = self.mul_add(power, rest, self.splat(coefficient));
        }
        self.bits_to_float(self.add_int(self.float_to_bits(power), self.shl(self.float_to_bits(shifted), 23)))
    }

    /// The first `LANES` values.
    #[inline(always)]
    fn get(self, values: &[f32]) -> Self::F {
        // SAFETY: the slice is checked to be long enough.
        unsafe { self.load(values[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn set(self, values: &mut [f32], a: Self::F) {
        // SAFETY: the slice is checked to be long enough.
        unsafe { self.store(values[..Self::LANES].as_mut_ptr(), a) }
    }
}

/// Defines methods of [`Simd`] whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*
     $(unsafe fn $access:ident($($operand:ident: $sort:ty),*) $(-> $loaded:ty)? $code:block)*) => {
        $(#[inline(always)]
        fn $name(self, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: `self` exists, so the CPU has these instructions.
            unsafe { $body }
        })*
        $(#[inline(always)]
        unsafe fn $access(self, $($operand: $sort),*) $(-> $loaded)? {
            // SAFETY: as above, and the caller vouches for the pointer.
            unsafe { $code }
        })*
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Runs `$body` with the constant `$name` equal to `$value`, which is one of the listed numbers.
macro_rules! with_const {
    ($name:ident = $value:expr, in [$($choice:literal),*] up to $most:expr => $body:expr) => {
        match $value {
            $($choice if const { $choice <= $most } => {
                const $name: usize = $choice;
                $body
            })*
            _ => unreachable!(),
        }
    };
}
pub(super) use with_const;
