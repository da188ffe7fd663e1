//! 256-bit vectors: AVX2 with FMA and F16C, and the same with AVX-VNNI's byte products.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let base =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (base && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Avx2(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enter_plain<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn enter_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Defines a multiply, and its addition to a sum, as assembly. Given intrinsics, the compiler does all of a tile's
/// multiplications first, and their results do not fit in sixteen registers.
macro_rules! multiply_then_add {
    ($name:ident, $multiply:literal, $add:literal) => {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn $name(sums: Option<__m256i>, a: __m256i, b: __m256i) -> __m256i {
            let mut result: __m256i;
            // SAFETY: the instructions are AVX2's, and touch only the named registers.
            unsafe {
                asm!(
                    concat!($multiply, " {}, {}, {}"),
                    lateout(ymm_reg) result, in(ymm_reg) a, in(ymm_reg) b, options(nomem, nostack, preserves_flags),
                );
                if let Some(sums) = sums {
                    asm!(
                        concat!($add, " {0}, {0}, {1}"),
                        inout(ymm_reg) sums => result, in(ymm_reg) result, options(nomem, nostack, preserves_flags),
                    );
                }
            }
            result
        }
    };
}
multiply_then_add!(byte_products, "vpmaddubsw", "vpaddw");
multiply_then_add!(word_products, "vpmaddwd", "vpaddd");

/// Assembly, because the compiler would split the intrinsic into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn add_word_products(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instruction is AVX-VNNI's, and touches only the named registers.
    unsafe {
        asm!(
            "{{vex}} vpdpwssd {}, {}, {}",
            inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const WIDE_BYTE_SUMS: bool = VNNI;
    const FAST_WORDS: bool = VNNI;

    type F = __m256;
    type I = __m256i;
    type Floats = Avx2<false>;
    type Unpaired = Self;

    fn unpaired(self) -> Self {
        self
    }

    fn floats(self) -> Avx2<false> {
        Avx2(())
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists, so the CPU has these instructions.
        unsafe { if const { VNNI } { enter_vnni(kernel) } else { enter_plain(kernel) } }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn mul_sub_from(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fnmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn sum(a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn greatest(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn splat_int(value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn mul_int(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shl(a: __m256i, bits: usize) -> __m256i { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shr(a: __m256i, bits: usize) -> __m256i { _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shr_signed(a: __m256i, bits: usize) -> __m256i { _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn look_up(table: [u8; 16], a: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), a)
        }
        fn gather(table: &[[u8; 4]], a: __m256i) -> __m256i {
            let last = _mm256_set1_epi32(table[1..].len() as i32);
            _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), _mm256_and_si256(a, last))
        }
        fn raise_low_bytes(a: __m256i) -> __m256i { _mm256_slli_epi16::<8>(a) }
        fn lower_signed_bytes(a: __m256i) -> __m256i { _mm256_srai_epi16::<8>(a) }
        fn pick_bytes(a: __m256i, bytes: [u8; 4]) -> __m256i {
            let lanes = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm256_shuffle_epi8(a, _mm256_or_si256(lanes, _mm256_set1_epi32(i32::from_le_bytes(bytes))))
        }

        fn int_to_float(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn half_to_float(a: __m256i) -> __m256 {
            let low_words = _mm256_shuffle_epi8(a, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(low_words)))
        }
        fn bits_to_float(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn float_to_bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }

        fn dot_bytes(sums: Option<__m256i>, unsigned: __m256i, signed: __m256i) -> __m256i {
            if const { VNNI } {
                _mm256_dpbusd_avx_epi32(sums.unwrap_or(_mm256_setzero_si256()), unsigned, signed)
            } else {
                byte_products(sums, unsigned, signed)
            }
        }
        fn widen(sums: __m256i) -> __m256i { if VNNI { sums } else { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) } }
        fn dot_words(sums: Option<__m256i>, a: __m256i, b: __m256i) -> __m256i {
            match sums {
                Some(sums) if const { VNNI } => add_word_products(sums, a, b),
                _ => word_products(sums, a, b),
            }
        }
        fn max_words(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi16(a, b) }
        fn join_words(low: __m256i, high: __m256i) -> __m256i { _mm256_blend_epi16::<0xaa>(low, _mm256_slli_epi32::<16>(high)) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }

        unsafe fn load(at: *const f32) -> __m256 { _mm256_loadu_ps(at) }
        unsafe fn load_f16(at: *const u16) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(at.cast())) }
        unsafe fn load_bf16(at: *const u16) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast()))))
        }
        unsafe fn load_bytes(at: *const i8) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadl_epi64(at.cast())) }
        unsafe fn store(at: *mut f32, a: __m256) { _mm256_storeu_ps(at, a) }
        unsafe fn store_f16(at: *mut u16, a: __m256) {
            _mm_storeu_si128(at.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        unsafe fn columns(at: *const u8, stride: usize, meanwhile: impl Fn(usize)) -> [__m256i; 4] {
            let mut rows = [_mm256_setzero_si256(); 4];
            count!(r in 4 => {
                meanwhile(r);
                rows[r] = _mm256_loadu2_m128i(at.add((r + 4) * stride).cast(), at.add(r * stride).cast());
            });
            let (low01, high01) = (_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[0], rows[1]));
            let (low23, high23) = (_mm256_unpacklo_epi32(rows[2], rows[3]), _mm256_unpackhi_epi32(rows[2], rows[3]));
            [
                _mm256_unpacklo_epi64(low01, low23),
                _mm256_unpackhi_epi64(low01, low23),
                _mm256_unpacklo_epi64(high01, high23),
                _mm256_unpackhi_epi64(high01, high23),
            ]
        }
    }
}
