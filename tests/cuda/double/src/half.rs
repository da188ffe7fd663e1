//! IEEE 754's binary16.

/// The value of the last place of a subnormal half: 2 to the power of -24.
const LEAST: f32 = 1.0 / (1 << 24) as f32;

#[inline(always)]
pub fn to_float(half: u16) -> f32 {
    let magnitude = u32::from(half & 0x7fff);
    let bits = match magnitude >> 10 {
        0 => (magnitude as i32 as f32 * LEAST).to_bits(),
        31 => magnitude << 13 | 0x7f80_0000,
        _ => (magnitude << 13) + ((127 - 15) << 23),
    };
    f32::from_bits(bits | u32::from(half >> 15) << 31)
}

/// Rounds to the nearest, and a tie to even.
#[inline(always)]
pub fn from_float(value: f32) -> u16 {
    let (size, bits) = (value.abs(), value.abs().to_bits());
    let magnitude = match size {
        _ if size.is_nan() => 0x7fff,
        65520.0.. => 0x7c00,
        _ if size < 1024.0 * LEAST => (size / LEAST).round_ties_even() as u32,
        _ => (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13,
    };
    (magnitude | value.to_bits() >> 31 << 15) as u16
}

#[test]
fn every_half_survives_and_ties_go_to_even() {
    assert_eq!([0x3c00, 0xc100, 0x7bff, 1, 0xfc00].map(to_float), [1.0, -2.5, 65504.0, LEAST, f32::NEG_INFINITY]);
    assert!(to_float(0x7e00).is_nan() && to_float(from_float(f32::NAN)).is_nan());
    for half in 0..0x7bff {
        let middle = (to_float(half) + to_float(half + 1)) / 2.0;
        let found = [-to_float(half), middle.next_down(), middle, middle.next_up()].map(from_float);
        assert_eq!(found, [half | 0x8000, half, half + half % 2, half + 1]);
    }
    assert_eq!([65519.0, 65520.0].map(from_float), [0x7bff, 0x7c00]);
}
