//! Instructions that give each lane a function of its own registers.

use super::registers::{Scalar, each};
use super::syntax::Operand;
use super::{Operands, Step};
use crate::half;

/// Makes a step of a function, whose parameters are the instruction's sources.
macro_rules! lanewise {
    ($operands:expr, |$($source:ident: $kind:ty),*| $result:expr) => {{
        let [to, $($source),*] = $operands.flat()?;
        Some(Box::new(move |warp: &mut super::Warp, _: &mut super::Block, mask| {
            $(let $source = warp.registers.read::<$kind>($source);)*
            let results = each(|lane| {
                $(let $source = $source[lane];)*
                $result
            });
            warp.registers.write(to, mask, &results);
            Ok(())
        }) as Step)
    }};
}

/// Evaluates the body with `$T` as the integer type that PTX calls `$name`.
macro_rules! with_integer {
    ($name:expr, $T:ident => $body:expr) => {
        with_integer!($name, $T => $body, "u16" | "b16" => u16, "s16" => i16, "u32" | "b32" => u32, "s32" => i32,
            "u64" | "b64" => u64, "s64" => i64)
    };
    ($name:expr, $T:ident => $body:expr, $($pattern:pat => $kind:ty),*) => {
        match $name {
            $($pattern => { type $T = $kind; $body })*
            _ => None,
        }
    };
}

pub fn step(parts: &[&str], o: Operands) -> Option<Step> {
    match parts {
        ["mov", "u32"] if matches!(o.list, [_, Operand::Name(_)]) => special(o),
        ["mov", "b32"] if matches!(o.list, [_, Operand::Vector(_)]) => {
            lanewise!(o, |low: u16, high: u16| u32::from(high) << 16 | u32::from(low))
        }
        ["popc", "b32"] => lanewise!(o, |a: u32| a.count_ones()),
        ["cvta", "to", "global", "u64"] | ["cvta", "global", "u64"] => lanewise!(o, |a: u64| a),
        ["cvt", rest @ ..] => conversion(rest, o),
        ["dp4a", "s32", "s32"] => lanewise!(o, |a: i32, b: i32, c: i32| {
            (0..4).fold(c, |sum, byte| sum.wrapping_add((a << (8 * byte) >> 24) * (b << (8 * byte) >> 24)))
        }),
        ["prmt", "b32"] => lanewise!(o, |a: u32, b: u32, selectors: u32| permute(a, b, selectors)),
        ["bfi", "b32"] => lanewise!(o, |field: u32, into: u32, start: u8, len: u8| {
            let window = (!u32::MAX.unbounded_shl(len.into())).unbounded_shl(start.into());
            into & !window | field.unbounded_shl(start.into()) & window
        }),
        ["mul", "wide", "u16"] => lanewise!(o, |a: u16, b: u16| u32::from(a) * u32::from(b)),
        ["mul", "wide", "u32"] => lanewise!(o, |a: u32, b: u32| u64::from(a) * u64::from(b)),
        ["mul", "wide", "s32"] => lanewise!(o, |a: i32, b: i32| i64::from(a) * i64::from(b)),
        ["mul", "hi", "u32"] => lanewise!(o, |a: u32, b: u32| (u64::from(a) * u64::from(b)) >> 32),
        ["mul", "hi", "s32"] => lanewise!(o, |a: i32, b: i32| (i64::from(a) * i64::from(b)) >> 32),
        [operation, "pred"] => logic(operation, o),
        [operation @ .., "f32"] => float(operation, o),
        [operation @ .., kind] => with_integer!(*kind, T => match operation {
            ["add"] => lanewise!(o, |a: T, b: T| a.wrapping_add(b)),
            ["sub"] => lanewise!(o, |a: T, b: T| a.wrapping_sub(b)),
            ["mul", "lo"] => lanewise!(o, |a: T, b: T| a.wrapping_mul(b)),
            ["mad", "lo"] => lanewise!(o, |a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)),
            // The manual leaves division by zero unspecified.
            ["div"] => lanewise!(o, |a: T, b: T| a.checked_div(b).unwrap_or(!0)),
            ["rem"] => lanewise!(o, |a: T, b: T| a.checked_rem(b).unwrap_or(!0)),
            ["neg"] => lanewise!(o, |a: T| a.wrapping_neg()),
            ["min"] => lanewise!(o, |a: T, b: T| a.min(b)),
            ["max"] => lanewise!(o, |a: T, b: T| a.max(b)),
            ["and"] => lanewise!(o, |a: T, b: T| a & b),
            ["or"] => lanewise!(o, |a: T, b: T| a | b),
            ["xor"] => lanewise!(o, |a: T, b: T| a ^ b),
            ["not"] => lanewise!(o, |a: T| !a),
            ["shl"] => lanewise!(o, |a: T, count: u32| a.unbounded_shl(count)),
            ["shr"] => lanewise!(o, |a: T, count: u32| a.unbounded_shr(count)),
            _ => any_type::<T>(operation, o),
        }),
        [] => None,
    }
}

fn any_type<T: Scalar>(operation: &[&str], o: Operands) -> Option<Step> {
    match operation {
        ["mov"] => lanewise!(o, |a: T| a),
        ["selp"] => lanewise!(o, |a: T, b: T, first: bool| if first { a } else { b }),
        ["setp", "eq"] => lanewise!(o, |a: T, b: T| a == b),
        // Only the comparisons that end in `u` hold for a NaN.
        ["setp", "ne"] => lanewise!(o, |a: T, b: T| a.lt(&b) | a.gt(&b)),
        ["setp", "lt"] => lanewise!(o, |a: T, b: T| a < b),
        ["setp", "le"] => lanewise!(o, |a: T, b: T| a <= b),
        ["setp", "gt"] => lanewise!(o, |a: T, b: T| a > b),
        ["setp", "ge"] => lanewise!(o, |a: T, b: T| a >= b),
        _ => None,
    }
}

fn logic(operation: &str, o: Operands) -> Option<Step> {
    match operation {
        "mov" => lanewise!(o, |a: bool| a),
        "not" => lanewise!(o, |a: bool| !a),
        "and" => lanewise!(o, |a: bool, b: bool| a & b),
        "or" => lanewise!(o, |a: bool, b: bool| a | b),
        "xor" => lanewise!(o, |a: bool, b: bool| a ^ b),
        _ => None,
    }
}

fn float(operation: &[&str], o: Operands) -> Option<Step> {
    match operation {
        ["add"] | ["add", "rn"] => lanewise!(o, |a: f32, b: f32| a + b),
        ["add", "rz"] => lanewise!(o, |a: f32, b: f32| add_toward_zero(a, b)),
        ["sub"] | ["sub", "rn"] => lanewise!(o, |a: f32, b: f32| a - b),
        ["mul"] | ["mul", "rn"] => lanewise!(o, |a: f32, b: f32| a * b),
        ["fma", "rn"] => lanewise!(o, |a: f32, b: f32, c: f32| a.mul_add(b, c)),
        ["div", "rn"] => lanewise!(o, |a: f32, b: f32| a / b),
        ["rcp", "rn"] => lanewise!(o, |a: f32| 1.0 / a),
        ["sqrt", "rn"] => lanewise!(o, |a: f32| a.sqrt()),
        ["rsqrt", "approx"] => lanewise!(o, |a: f32| 1.0 / a.sqrt()),
        ["ex2", "approx"] => lanewise!(o, |a: f32| a.exp2()),
        ["abs"] => lanewise!(o, |a: f32| a.abs()),
        ["neg"] => lanewise!(o, |a: f32| -a),
        ["min"] => lanewise!(o, |a: f32, b: f32| a.min(b)),
        ["max"] => lanewise!(o, |a: f32, b: f32| a.max(b)),
        ["setp", "neu"] => lanewise!(o, |a: f32, b: f32| a != b),
        ["setp", "ltu"] => lanewise!(o, |a: f32, b: f32| !a.ge(&b)),
        ["setp", "leu"] => lanewise!(o, |a: f32, b: f32| !a.gt(&b)),
        ["setp", "gtu"] => lanewise!(o, |a: f32, b: f32| !a.le(&b)),
        ["setp", "geu"] => lanewise!(o, |a: f32, b: f32| !a.lt(&b)),
        _ => any_type::<f32>(operation, o),
    }
}

/// Rust's casts from floats saturate and take NaN to 0, as PTX's do.
fn conversion(parts: &[&str], o: Operands) -> Option<Step> {
    match parts {
        ["f32", "f16"] => lanewise!(o, |a: u16| half::to_float(a)),
        ["rn", "f16", "f32"] => lanewise!(o, |a: f32| half::from_float(a)),
        ["rn", "f16x2", "f32"] => {
            lanewise!(o, |high: f32, low: f32| u32::from(half::from_float(high)) << 16
                | u32::from(half::from_float(low)))
        }
        ["rn", "f32", "s32"] => lanewise!(o, |a: i32| a as f32),
        ["rn", "f32", "u32"] => lanewise!(o, |a: u32| a as f32),
        ["rni", "f32", "f32"] => lanewise!(o, |a: f32| a.round_ties_even()),
        ["rzi", "f32", "f32"] => lanewise!(o, |a: f32| a.trunc()),
        ["rni", "s32", "f32"] => lanewise!(o, |a: f32| a.round_ties_even() as i32),
        ["rzi", "s32", "f32"] => lanewise!(o, |a: f32| a as i32),
        [to, from] => {
            with_integer!(*to, To => with_integer!(*from, T => lanewise!(o, |a: T| To::from_register(a.to_register()))))
        }
        _ => None,
    }
}

fn special(o: Operands) -> Option<Step> {
    let (Some(to), Operand::Name(name)) = (o.place(&o.list[0]), &o.list[1]) else { return None };
    let (name, axis) = name.split_once('.')?;
    let axis = "xyz".find(axis)?;
    let which = ["%tid", "%ntid", "%ctaid", "%nctaid"].iter().position(|known| *known == name)?;
    Some(Box::new(move |warp, block, mask| {
        let values = match (which, axis) {
            (0, 0) => each(|lane| warp.thread(lane).into()),
            _ => [[[0; 3], [block.threads, 1, 1], block.index, block.grid][which][axis]; 32],
        };
        warp.registers.write(to, mask, &values);
        Ok(())
    }))
}

/// Each of four selectors names one of the eight bytes, or with 8 added, that byte's sign.
#[inline(always)]
fn permute(low: u32, high: u32, selectors: u32) -> u32 {
    (0..4).fold(0, |result, byte| {
        let selector = selectors >> (4 * byte);
        let chosen = (if selector & 4 == 0 { low } else { high } >> (selector % 4 * 8)) & 0xff;
        result | if selector & 8 == 0 { chosen } else { (chosen >> 7) * 0xff } << (8 * byte)
    })
}

fn add_toward_zero(a: f32, b: f32) -> f32 {
    let (sum, (large, small)) = (a + b, if a.abs() < b.abs() { (b, a) } else { (a, b) });
    // What rounding to the nearest lost, exactly.
    let lost = small - (sum - large);
    let rounded_away = sum > 0.0 && lost < 0.0 || sum < 0.0 && lost > 0.0;
    if rounded_away { f32::from_bits(sum.to_bits() - 1) } else { sum }
}
