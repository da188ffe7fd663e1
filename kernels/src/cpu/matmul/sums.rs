//! The arithmetic of a quantized matmul, for `R` vectors of rows and `T` tokens at a time.
//!
//! Each lane of a vector works on its own row, and a token's activations are broadcast four at a time, so nothing is
//! ever summed across lanes. Formats with small blocks turn each group of 32 products into a float. K-quants scale
//! their groups as integers and do so once in 256, which makes them a quarter faster on AVX2.

use std::marker::PhantomData;
use std::mem::offset_of;

use super::staged::{BlockQ8, BlockQ8K, BlockQ12};
use super::unpack::{CodeKind, FP4_CENTRE};
use crate::cpu::simd::{SHIFTER, Simd};

/// A value for each token and vector of rows.
#[derive(Clone, Copy)]
pub(super) struct Cells<V> {
    pub start: *mut V,
    /// From one token's values to the next one's.
    pub stride: usize,
}

pub(super) struct Sums<S: Simd, C, const R: usize, const T: usize> {
    s: S,
    tokens: [*const u8; T],
    /// Where the tokens' current block is in their rows, and how many of its groups are done.
    offset: usize,
    groups_done: usize,
    results: Cells<S::F>,
    /// A K-quant block's scaled groups so far. They are floats on tiers with wide byte sums.
    totals: Cells<S::I>,
    codes: PhantomData<C>,
}

impl<S: Simd, C, const R: usize, const T: usize> Copy for Sums<S, C, R, T> {}

impl<S: Simd, C, const R: usize, const T: usize> Clone for Sums<S, C, R, T> {
    fn clone(&self) -> Self {
        *self
    }
}

/// Whether codes of this kind are multiplied as 16-bit words.
pub(super) const fn as_words<S: Simd, C: CodeKind>() -> bool {
    C::SIGNED && !S::WIDE_BYTE_SUMS
}

/// Vector `index` of the operands that are multiplied, from the unpacker's codes: eight of bytes or sixteen of words.
#[inline(always)]
pub(super) fn operand<S: Simd, C: CodeKind>(s: S, codes: &impl Fn(usize) -> S::I, index: usize) -> S::I {
    if const { as_words::<S, C>() } {
        let bytes = codes(index / 2);
        if index.is_multiple_of(2) { s.raise_low_bytes(bytes) } else { s.and(bytes, s.splat_int(0xff00_ff00)) }
    } else {
        codes(index)
    }
}

impl<S: Simd, C: CodeKind, const R: usize, const T: usize> Sums<S, C, R, T> {
    const BLOCK_BYTES: usize = if C::LONG {
        size_of::<BlockQ8K>()
    } else if as_words::<S, C>() {
        size_of::<BlockQ12>()
    } else {
        size_of::<BlockQ8>()
    };
    /// Of so many of a token's activations.
    pub const BYTES_OF_256: usize = if C::LONG { 1 } else { 8 } * Self::BLOCK_BYTES;
    /// After how many of a group's eight steps its sums are widened.
    const CHAIN: usize = match (S::WIDE_BYTE_SUMS, C::HALVES) {
        (false, _) => C::CHAIN,
        (true, false) => 8,
        (true, true) => 4,
    };
    /// Whether sums begin at [`BlockQ8::start`].
    const SHIFTED: bool = C::CENTRED && S::WIDE_BYTE_SUMS;
    /// A large tile on AVX2 needs every register. Its memory accesses are volatile, or the compiler would move them
    /// earlier and then spill the sums.
    const IN_ORDER: bool = R > 1 && S::LANES == 8 && cfg!(target_arch = "x86_64");
    /// Whether the operands have been through [`Simd::pair_codes`], as a panel's are on some tiers.
    const PAIRED: bool = R > 1 && S::PAIRS_TOKENS;

    /// Continues `results` from column `first_col`.
    ///
    /// # Safety
    /// While this is used, both kinds of cells are valid and aligned, `totals` start as zero, and the tokens' rows have
    /// a block in the form that `C` takes for every block that is added.
    #[inline(always)]
    pub unsafe fn new(
        s: S,
        tokens: [*const u8; T],
        first_col: usize,
        results: Cells<S::F>,
        totals: Cells<S::I>,
    ) -> Self {
        let offset = first_col / if C::LONG { 256 } else { 32 } * Self::BLOCK_BYTES;
        Sums { s, tokens, offset, groups_done: 0, results, totals, codes: PhantomData }
    }

    /// The sums of other tokens at the same column, whose cells are `ahead` tokens further on.
    ///
    /// # Safety
    /// As for `new`.
    #[inline(always)]
    pub unsafe fn of_others<const N: usize>(self, tokens: [*const u8; N], ahead: usize) -> Sums<S, C, R, N> {
        let Sums { s, offset, groups_done, mut results, mut totals, codes, .. } = self;
        results.start = results.start.wrapping_add(ahead * results.stride);
        totals.start = totals.start.wrapping_add(ahead * totals.stride);
        Sums { s, tokens, offset, groups_done, results, totals, codes }
    }

    /// Moves to the column that others have reached.
    #[inline(always)]
    pub fn catch_up<const N: usize>(&mut self, others: &Sums<S, C, R, N>) {
        (self.offset, self.groups_done) = (others.offset, others.groups_done);
    }

    /// # Safety
    /// `at` is valid and aligned.
    #[inline(always)]
    pub unsafe fn read<V>(at: *const V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { if const { Self::IN_ORDER } { at.read_volatile() } else { at.read() } }
    }

    #[inline(always)]
    fn get<V>(cells: Cells<V>, t: usize, r: usize) -> V {
        // SAFETY: the cells are `new`'s.
        unsafe { Self::read(cells.start.add(t * cells.stride + r)) }
    }

    #[inline(always)]
    fn set<V>(cells: Cells<V>, t: usize, r: usize, value: V) {
        let at = cells.start.wrapping_add(t * cells.stride + r);
        // SAFETY: the cells are `new`'s.
        unsafe { if const { Self::IN_ORDER } { at.write_volatile(value) } else { at.write(value) } }
    }

    /// Four bytes of a token's current block.
    #[inline(always)]
    fn word(&self, t: usize, at: usize) -> u32 {
        // SAFETY: `new`'s caller vouches for the block, and `at` is always one of its fields.
        unsafe { Self::read(self.tokens[t].add(self.offset + at).cast()) }
    }

    /// The same in every lane.
    #[inline(always)]
    fn four(&self, t: usize, at: usize) -> S::I {
        self.s.splat_int(self.word(t, at))
    }

    #[inline(always)]
    fn number(&self, t: usize, at: usize) -> S::F {
        self.s.bits_to_float(self.four(t, at))
    }

    /// Multiplies one vector of operands of each vector of rows with every token.
    #[inline(always)]
    fn step(&self, sums: &mut [[S::I; R]; T], operands: &impl Fn(usize, usize) -> S::I, index: usize, first: bool) {
        if const { Self::PAIRED } {
            return self.step_in_pairs(sums, operands, index, first);
        }
        let (s, mut weights) = (self.s, [self.s.splat_int(0); R]);
        count!(r in R => {
            weights[r] = operands(r, index);
        });
        count!(t in T => {
            let four = s.four_bytes(self.word(t, 32 * self.groups_done + 4 * index));
            count!(r in R => {
                let so_far = if first { None } else { Some(sums[t][r]) };
                sums[t][r] = if const { as_words::<S, C>() } {
                    s.dot_words(so_far, weights[r], four)
                } else {
                    s.dot_bytes(so_far, weights[r], four)
                };
            });
        });
    }

    /// An even step does the next one's work too. Two tokens' sums are mixed until the chain's last step parts them.
    #[inline(always)]
    fn step_in_pairs(
        &self,
        sums: &mut [[S::I; R]; T],
        operands: &impl Fn(usize, usize) -> S::I,
        index: usize,
        first: bool,
    ) {
        let (s, at) = (self.s, 32 * self.groups_done + 4 * index);
        if (index + 1).is_multiple_of(Self::CHAIN) {
            count!(pair in T / 2 => {
                count!(r in R => {
                    [sums[2 * pair][r], sums[2 * pair + 1][r]] = s.unpair_sums([sums[2 * pair][r], sums[2 * pair + 1][r]]);
                });
            });
        }
        if index % 2 == 1 {
            return;
        }
        let mut eights = [0; T];
        count!(t in T => {
            // SAFETY: as in `word`.
            eights[t] = unsafe { self.tokens[t].add(self.offset + at).cast::<u64>().read_unaligned() };
        });
        count!(r in R => {
            count!(half in 2 => {
                let codes = operands(r, index + half);
                count!(pair in T / 2 => {
                    let so_far = if first { None } else { Some(sums[2 * pair + half][r]) };
                    sums[2 * pair + half][r] = s.dot_pairs(so_far, codes, [eights[2 * pair], eights[2 * pair + 1]]);
                });
            });
            if const { T % 2 == 1 } {
                let [low, high] = s.unpair_codes([operands(r, index), operands(r, index + 1)]);
                let sum = s.dot_bytes(if first { None } else { Some(sums[T - 1][r]) }, low, s.four_bytes(self.word(T - 1, at)));
                sums[T - 1][r] = s.dot_bytes(Some(sum), high, s.four_bytes(self.word(T - 1, at + 4)));
            }
        });
    }

    /// Adds 32 weights whose halves each have a scale, and whose codes have their zero at [`FP4_CENTRE`].
    #[inline(always)]
    fn add_halves(&mut self, operands: impl Fn(usize, usize) -> S::I, scales: impl Fn(usize, usize) -> S::F) {
        let (s, mut sums) = (self.s, [[self.s.splat_int(0); R]; T]);
        unrolled!(HALF in [0, 1] {
            unrolled!(STEP in [0, 1, 2, 3] {
                self.step(&mut sums, &operands, 4 * HALF + STEP, STEP == 0);
            });
            count!(t in T => {
                let (step, first) = (self.number(t, offset_of!(BlockQ8, step)), self.number(t, offset_of!(BlockQ8, half_sum)));
                let own = if HALF == 0 { first } else { s.sub(self.number(t, offset_of!(BlockQ8, sum)), first) };
                let excess = s.mul(own, s.splat(FP4_CENTRE.into()));
                count!(r in R => {
                    let negated = s.mul_sub_from(s.int_to_float(s.widen(sums[t][r])), step, excess);
                    Self::set(self.results, t, r, s.mul_sub_from(negated, scales(r, HALF), Self::get(self.results, t, r)));
                });
            });
        });
        self.offset += Self::BLOCK_BYTES;
    }

    /// Adds a block of 32 weights, with the `factors(r, _)` that [`super::unpack::GroupSink::short`] was given.
    #[inline(always)]
    pub fn add_short(&mut self, operands: impl Fn(usize, usize) -> S::I, factors: impl Fn(usize, usize) -> S::F) {
        if const { C::HALVES } {
            return self.add_halves(operands, factors);
        }
        let (s, mut sums) = (self.s, [[self.s.splat_int(0); R]; T]);
        if const { Self::SHIFTED } {
            count!(t in T => {
                let start = if S::SIGNED_CODES { SHIFTER.to_bits() } else { self.word(t, offset_of!(BlockQ8, start)) };
                sums[t] = [s.splat_int(start); R];
            });
        }
        unrolled!(STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
            if const { as_words::<S, C>() } {
                self.step(&mut sums, &operands, 2 * STEP, STEP == 0);
                self.step(&mut sums, &operands, 2 * STEP + 1, false);
            } else {
                self.step(&mut sums, &operands, STEP, !Self::SHIFTED && STEP.is_multiple_of(Self::CHAIN));
            }
            if const { STEP == 3 && Self::CHAIN == 4 } {
                count!(t in T => {
                    count!(r in R => {
                        Self::set(self.totals, t, r, s.widen(sums[t][r]));
                    });
                });
            }
        });
        count!(t in T => {
            let at = if as_words::<S, C>() { offset_of!(BlockQ12, step) } else { offset_of!(BlockQ8, step) };
            let step = self.number(t, at);
            count!(r in R => {
                let (mut sum, mut result) = (sums[t][r], Self::get(self.results, t, r));
                if const { Self::SHIFTED } {
                    result = s.mul_add(s.unshift(s.bits_to_float(sum), factors(r, 0), factors(r, 1)), step, result);
                } else {
                    if const { !as_words::<S, C>() } {
                        result = s.mul_sub_from(factors(r, 1), self.number(t, offset_of!(BlockQ8, sum)), result);
                        sum = s.widen(sum);
                    }
                    if const { Self::CHAIN == 4 } {
                        sum = s.add_int(sum, Self::get(self.totals, t, r));
                    }
                    result = s.mul_add(s.int_to_float(sum), s.mul(factors(r, 0), step), result);
                }
                Self::set(self.results, t, r, result);
            });
        });
        self.offset += Self::BLOCK_BYTES;
    }

    /// Adds the next group of a K-quant block. `scales(r, half)` is as [`super::unpack::GroupSink::group`] has it.
    #[inline(always)]
    pub fn add_group(&mut self, operands: impl Fn(usize, usize) -> S::I, scales: impl Fn(usize, usize) -> S::I) {
        let (s, mut sums) = (self.s, [[self.s.splat_int(0); R]; T]);
        unrolled!(STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
            self.step(&mut sums, &operands, STEP, const { STEP.is_multiple_of(Self::CHAIN) });
            if const { (STEP + 1).is_multiple_of(Self::CHAIN) } {
                count!(r in R => {
                    let scale = scales(r, if C::HALVES { STEP / 4 } else { 0 });
                    count!(t in T => {
                        let total = Self::get(self.totals, t, r);
                        let total = if const { S::WIDE_BYTE_SUMS } {
                            let sum = s.int_to_float(sums[t][r]);
                            s.float_to_bits(s.mul_add(sum, s.bits_to_float(scale), s.bits_to_float(total)))
                        } else {
                            s.dot_words(Some(total), sums[t][r], scale)
                        };
                        Self::set(self.totals, t, r, total);
                    });
                });
            }
        });
        self.groups_done += 1;
    }

    /// Ends a K-quant block. `units(r, 0)` multiplies its scales and `units(r, 1)` its `mins(r, pair)`.
    #[inline(always)]
    pub fn end_block(&mut self, units: impl Fn(usize, usize) -> S::F, mins: impl Fn(usize, usize) -> S::I) {
        let (s, mut taken) = (self.s, [[self.s.splat_int(0); R]; T]);
        let first = if C::HALVES { offset_of!(BlockQ8K, half_sums) } else { offset_of!(BlockQ8K, group_sums) };
        unrolled!(PAIR in [0, 1, 2, 3, 4, 5, 6, 7] {
            if const { PAIR < C::MIN_PAIRS } {
                let mut pairs = [s.splat_int(0); R];
                count!(r in R => {
                    pairs[r] = mins(r, PAIR);
                });
                count!(t in T => {
                    let sums = self.four(t, first + 4 * PAIR);
                    count!(r in R => {
                        taken[t][r] = s.dot_words(if PAIR == 0 { None } else { Some(taken[t][r]) }, pairs[r], sums);
                    });
                });
            }
        });
        count!(t in T => {
            let step = self.number(t, offset_of!(BlockQ8K, step));
            count!(r in R => {
                let total = Self::get(self.totals, t, r);
                let total = if S::WIDE_BYTE_SUMS { s.bits_to_float(total) } else { s.int_to_float(total) };
                let block = s.mul_sub_from(s.int_to_float(taken[t][r]), units(r, 1), s.mul(total, units(r, 0)));
                Self::set(self.results, t, r, s.mul_add(block, step, Self::get(self.results, t, r)));
                Self::set(self.totals, t, r, s.splat_int(0));
            });
        });
        (self.offset, self.groups_done) = (self.offset + Self::BLOCK_BYTES, 0);
    }
}
