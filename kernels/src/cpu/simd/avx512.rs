//! 512-bit vectors, with VNNI's byte products.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Avx512> {
        let present = [
            is_x86_feature_detected!("avx512f"),
            is_x86_feature_detected!("avx512bw"),
            is_x86_feature_detected!("avx512dq"),
            is_x86_feature_detected!("avx512vl"),
            is_x86_feature_detected!("avx512vnni"),
        ];
        (present == [true; 5]).then_some(Avx512(()))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Assembly, because the compiler would split the intrinsic into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_word_products(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is VNNI's, and touches only the named registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const WIDE_BYTE_SUMS: bool = true;
    const FAST_WORDS: bool = true;

    type F = __m512;
    type I = __m512i;
    type Floats = Self;
    type Unpaired = Self;

    fn unpaired(self) -> Self {
        self
    }

    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists, so the CPU has these instructions.
        unsafe { enter(kernel) }
    }

    #[inline(always)]
    fn widen(self, sums: __m512i) -> __m512i {
        sums
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn mul_sub_from(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fnmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn greatest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }

        fn splat_int(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn mul_int(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shl(a: __m512i, bits: usize) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shr(a: __m512i, bits: usize) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shr_signed(a: __m512i, bits: usize) -> __m512i { _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn look_up(table: [u8; 16], a: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), a)
        }
        fn gather(table: &[[u8; 4]], a: __m512i) -> __m512i {
            let last = _mm512_set1_epi32(table[1..].len() as i32);
            _mm512_i32gather_epi32::<4>(_mm512_and_si512(a, last), table.as_ptr().cast())
        }
        fn raise_low_bytes(a: __m512i) -> __m512i { _mm512_slli_epi16::<8>(a) }
        fn lower_signed_bytes(a: __m512i) -> __m512i { _mm512_srai_epi16::<8>(a) }
        fn pick_bytes(a: __m512i, bytes: [u8; 4]) -> __m512i {
            let lanes = _mm512_broadcast_i32x4(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm512_shuffle_epi8(a, _mm512_or_si512(lanes, _mm512_set1_epi32(i32::from_le_bytes(bytes))))
        }

        fn int_to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn half_to_float(a: __m512i) -> __m512 { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a)) }
        fn bits_to_float(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn float_to_bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }

        fn dot_bytes(sums: Option<__m512i>, unsigned: __m512i, signed: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums.unwrap_or(_mm512_setzero_si512()), unsigned, signed)
        }
        fn dot_words(sums: Option<__m512i>, a: __m512i, b: __m512i) -> __m512i {
            match sums {
                Some(sums) => add_word_products(sums, a, b),
                None => _mm512_madd_epi16(a, b),
            }
        }
        fn max_words(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi16(a, b) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }

        unsafe fn load(at: *const f32) -> __m512 { _mm512_loadu_ps(at) }
        unsafe fn load_f16(at: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(at.cast())) }
        unsafe fn load_bf16(at: *const u16) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast()))))
        }
        unsafe fn load_bytes(at: *const i8) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(at.cast())) }
        unsafe fn store(at: *mut f32, a: __m512) { _mm512_storeu_ps(at, a) }
        unsafe fn store_f16(at: *mut u16, a: __m512) {
            _mm256_storeu_si256(at.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        unsafe fn columns(at: *const u8, stride: usize, meanwhile: impl Fn(usize)) -> [__m512i; 4] {
            let mut rows = [_mm512_setzero_si512(); 4];
            count!(r in 4 => {
                meanwhile(r);
                rows[r] = _mm512_castsi128_si512(_mm_loadu_si128(at.add(r * stride).cast()));
                rows[r] = _mm512_inserti32x4::<1>(rows[r], _mm_loadu_si128(at.add((r + 4) * stride).cast()));
                rows[r] = _mm512_inserti32x4::<2>(rows[r], _mm_loadu_si128(at.add((r + 8) * stride).cast()));
                rows[r] = _mm512_inserti32x4::<3>(rows[r], _mm_loadu_si128(at.add((r + 12) * stride).cast()));
            });
            let (low01, high01) = (_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[0], rows[1]));
            let (low23, high23) = (_mm512_unpacklo_epi32(rows[2], rows[3]), _mm512_unpackhi_epi32(rows[2], rows[3]));
            [
                _mm512_unpacklo_epi64(low01, low23),
                _mm512_unpackhi_epi64(low01, low23),
                _mm512_unpacklo_epi64(high01, high23),
                _mm512_unpackhi_epi64(high01, high23),
            ]
        }
    }
}
