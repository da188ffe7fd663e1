//! ARM's vectors in pairs, with the byte products of `sdot`, and the same with those of i8mm's `smmla`.
//!
//! Stable Rust has no intrinsics for those, nor for half-precision conversions, so they are assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Simd, intrinsics};

type F = [float32x4_t; 2];
type I = [uint32x4_t; 2];

#[derive(Clone, Copy)]
pub(crate) struct Neon<const I8MM: bool>(());

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"))).then_some(Neon(()))
    }
}

#[target_feature(enable = "dotprod")]
fn enter_plain<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "dotprod,i8mm")]
fn enter_i8mm<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Defines an instruction that adds products of two vectors to a third.
macro_rules! accumulating {
    ($name:ident, $feature:literal, $instruction:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
            // SAFETY: the instruction touches only the named registers.
            unsafe { asm!($instruction, inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags)) };
            sums
        }
    };
}
accumulating!(sdot_by_first, "dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.4b[0]");
accumulating!(smmla, "i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b");

#[inline(always)]
fn widen_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every such CPU has the instruction, and it touches only the named registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn narrow_floats(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: as above.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

/// Both halves of a vector, each made alike.
macro_rules! halves {
    ($half:ident => $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

/// The first 64 bits of `a` and of `b`, and their second.
#[inline(always)]
fn zip_pairs(a: uint32x4_t, b: uint32x4_t) -> [uint32x4_t; 2] {
    // SAFETY: every such CPU has NEON.
    unsafe {
        let (a, b) = (vreinterpretq_u64_u32(a), vreinterpretq_u64_u32(b));
        [vreinterpretq_u32_u64(vzip1q_u64(a, b)), vreinterpretq_u32_u64(vzip2q_u64(a, b))]
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    const LANES: usize = 8;
    const WIDE_BYTE_SUMS: bool = true;
    const SIGNED_CODES: bool = true;
    const PAIRS_TOKENS: bool = I8MM;
    const TILE_TOKENS: usize = 4;

    type F = F;
    type I = I;
    type Floats = Neon<false>;
    type Unpaired = Neon<false>;

    fn floats(self) -> Neon<false> {
        Neon(())
    }

    fn unpaired(self) -> Neon<false> {
        Neon(())
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists, so the CPU has these instructions.
        unsafe { if const { I8MM } { enter_i8mm(kernel) } else { enter_plain(kernel) } }
    }

    #[inline(always)]
    fn widen(self, sums: I) -> I {
        sums
    }

    #[inline(always)]
    fn unpair_sums(self, [first, second]: [I; 2]) -> [I; 2] {
        let [low, high] = halves!(h => zip_pairs(first[h], second[h]));
        [[low[0], high[0]], [low[1], high[1]]]
    }

    intrinsics! {
        fn splat(value: f32) -> F { [vdupq_n_f32(value); 2] }
        fn add(a: F, b: F) -> F { halves!(h => vaddq_f32(a[h], b[h])) }
        fn sub(a: F, b: F) -> F { halves!(h => vsubq_f32(a[h], b[h])) }
        fn mul(a: F, b: F) -> F { halves!(h => vmulq_f32(a[h], b[h])) }
        fn div(a: F, b: F) -> F { halves!(h => vdivq_f32(a[h], b[h])) }
        fn mul_add(a: F, b: F, c: F) -> F { halves!(h => vfmaq_f32(c[h], a[h], b[h])) }
        fn mul_sub_from(a: F, b: F, c: F) -> F { halves!(h => vfmsq_f32(c[h], a[h], b[h])) }
        fn max(a: F, b: F) -> F { halves!(h => vbslq_f32(vcgtq_f32(a[h], b[h]), a[h], b[h])) }
        fn min(a: F, b: F) -> F { halves!(h => vbslq_f32(vcltq_f32(a[h], b[h]), a[h], b[h])) }
        fn sum(a: F) -> f32 { vaddvq_f32(vaddq_f32(a[0], a[1])) }
        fn greatest(a: F) -> f32 { vmaxnmvq_f32(vmaxnmq_f32(a[0], a[1])) }

        fn splat_int(value: u32) -> I { [vdupq_n_u32(value); 2] }
        fn add_int(a: I, b: I) -> I { halves!(h => vaddq_u32(a[h], b[h])) }
        fn mul_int(a: I, b: I) -> I { halves!(h => vmulq_u32(a[h], b[h])) }
        fn and(a: I, b: I) -> I { halves!(h => vandq_u32(a[h], b[h])) }
        fn or(a: I, b: I) -> I { halves!(h => vorrq_u32(a[h], b[h])) }
        fn xor(a: I, b: I) -> I { halves!(h => veorq_u32(a[h], b[h])) }
        fn shl(a: I, bits: usize) -> I { halves!(h => vshlq_u32(a[h], vdupq_n_s32(bits as i32))) }
        fn shr(a: I, bits: usize) -> I { halves!(h => vshlq_u32(a[h], vdupq_n_s32(-(bits as i32)))) }
        fn shr_signed(a: I, bits: usize) -> I {
            halves!(h => vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(a[h]), vdupq_n_s32(-(bits as i32)))))
        }
        fn look_up(table: [u8; 16], a: I) -> I {
            halves!(h => vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(a[h]))))
        }
        fn gather(table: &[[u8; 4]], a: I) -> I {
            let mut lanes = std::mem::transmute::<I, [u32; 8]>(a);
            count!(lane in 8 => {
                lanes[lane] = u32::from_le_bytes(table[lanes[lane] as usize & (table.len() - 1)]);
            });
            std::mem::transmute::<[u32; 8], I>(lanes)
        }
        fn raise_low_bytes(a: I) -> I { halves!(h => vreinterpretq_u32_u16(vshlq_n_u16::<8>(vreinterpretq_u16_u32(a[h])))) }
        fn lower_signed_bytes(a: I) -> I { halves!(h => vreinterpretq_u32_s16(vshrq_n_s16::<8>(vreinterpretq_s16_u32(a[h])))) }
        fn pick_bytes(a: I, bytes: [u8; 4]) -> I {
            let lanes = vld1q_u32([0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c].as_ptr());
            let picks = vreinterpretq_u8_u32(vorrq_u32(lanes, vdupq_n_u32(u32::from_le_bytes(bytes))));
            halves!(h => vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(a[h]), picks)))
        }

        fn int_to_float(a: I) -> F { halves!(h => vcvtq_f32_s32(vreinterpretq_s32_u32(a[h]))) }
        fn half_to_float(a: I) -> F { halves!(h => widen_halves(vmovn_u32(a[h]))) }
        fn bits_to_float(a: I) -> F { halves!(h => vreinterpretq_f32_u32(a[h])) }
        fn float_to_bits(a: F) -> I { halves!(h => vreinterpretq_u32_f32(a[h])) }

        fn four_bytes(bytes: u32) -> I { [vsetq_lane_u32::<0>(bytes, vdupq_n_u32(0)); 2] }
        fn dot_bytes(sums: Option<I>, codes: I, four: I) -> I {
            let sums = sums.unwrap_or([vdupq_n_u32(0); 2]);
            halves!(h => sdot_by_first(sums[h], codes[h], four[h]))
        }
        fn dot_words(sums: Option<I>, a: I, b: I) -> I {
            let sums = sums.unwrap_or([vdupq_n_u32(0); 2]);
            halves!(h => {
                let (a, b) = (vreinterpretq_s32_u32(a[h]), vreinterpretq_s32_u32(b[h]));
                let even = vmlal_s16(vreinterpretq_s32_u32(sums[h]), vmovn_s32(a), vmovn_s32(b));
                vreinterpretq_u32_s32(vmlal_s16(even, vshrn_n_s32::<16>(a), vshrn_n_s32::<16>(b)))
            })
        }

        fn pair_codes(codes: [I; 2]) -> [I; 2] {
            [halves!(h => vzip1q_u32(codes[0][h], codes[1][h])), halves!(h => vzip2q_u32(codes[0][h], codes[1][h]))]
        }
        fn unpair_codes(codes: [I; 2]) -> [I; 2] {
            [halves!(h => vuzp1q_u32(codes[0][h], codes[1][h])), halves!(h => vuzp2q_u32(codes[0][h], codes[1][h]))]
        }
        fn dot_pairs(sums: Option<I>, codes: I, eights: [u64; 2]) -> I {
            let sums = sums.unwrap_or([vdupq_n_u32(0); 2]);
            let tokens = vreinterpretq_u32_u64(vcombine_u64(vcreate_u64(eights[0]), vcreate_u64(eights[1])));
            if const { I8MM } { halves!(h => smmla(sums[h], tokens, codes[h])) } else { unreachable!() }
        }

        fn prefetch(at: *const u8) { asm!("prfm pldl2keep, [{}]", in(reg) at, options(readonly, nostack, preserves_flags)) }

        unsafe fn load(at: *const f32) -> F { at.cast::<F>().read_unaligned() }
        unsafe fn load_f16(at: *const u16) -> F { halves!(h => widen_halves(at.cast::<uint16x4_t>().add(h).read_unaligned())) }
        unsafe fn load_bf16(at: *const u16) -> F {
            halves!(h => vreinterpretq_f32_u32(vshll_n_u16::<16>(at.cast::<uint16x4_t>().add(h).read_unaligned())))
        }
        unsafe fn load_bytes(at: *const i8) -> I {
            let words = vmovl_s8(vld1_s8(at));
            [vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(words))), vreinterpretq_u32_s32(vmovl_high_s16(words))]
        }
        unsafe fn store(at: *mut f32, a: F) { at.cast::<F>().write_unaligned(a) }
        unsafe fn store_f16(at: *mut u16, a: F) { at.cast::<[uint16x4_t; 2]>().write_unaligned(halves!(h => narrow_floats(a[h]))) }
        unsafe fn columns(at: *const u8, stride: usize, meanwhile: impl Fn(usize)) -> [I; 4] {
            let [low, high] = halves!(h => {
                let [[a, b], [c, d]] = halves!(two => {
                    meanwhile(2 * h + two);
                    halves!(r => vreinterpretq_u32_u8(vld1q_u8(at.add((4 * h + 2 * two + r) * stride))))
                });
                [zip_pairs(vzip1q_u32(a, b), vzip1q_u32(c, d)), zip_pairs(vzip2q_u32(a, b), vzip2q_u32(c, d))]
            });
            [[low[0][0], high[0][0]], [low[0][1], high[0][1]], [low[1][0], high[1][0]], [low[1][1], high[1][1]]]
        }
    }
}
