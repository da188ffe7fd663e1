//! Instructions in which the lanes of a warp exchange values.
//!
//! For `ldmatrix` and `mma`, one register across the warp is a fragment: 8 rows of 16 bytes, of which lane `4g + t`
//! holds bytes `4t` to `4t + 3` of row `g`.

use super::registers::{Lanes, Place, RegisterFile, each};
use super::shared::SEVERAL;
use super::transfers::from_bytes;
use super::{Operands, Step};
use crate::half;

pub fn step(parts: &[&str], o: Operands) -> Option<Step> {
    match parts {
        ["shfl", "sync", "bfly", "b32"] => butterfly(o),
        ["ldmatrix", "sync", "aligned", "m8n8", "x4", "shared", "b16"] => load_matrices(o, false),
        ["ldmatrix", "sync", "aligned", "m8n8", "x4", "trans", "shared", "b16"] => load_matrices(o, true),
        ["mma", "sync", "aligned", shape, "row", "col", kinds @ ..] => match (*shape, kinds) {
            ("m16n8k8", ["f32", "f16", "f16", "f32"]) => multiply::<8>(o, 2, 1),
            ("m16n8k16", ["f32", "f16", "f16", "f32"]) => multiply::<8>(o, 2, 2),
            ("m8n8k16", ["s32", "s8", "s8", "s32"]) => multiply::<16>(o, 1, 1),
            ("m16n8k16", ["s32", "s8", "s8", "s32"]) => multiply::<16>(o, 2, 1),
            ("m16n8k32", ["s32", "s8", "s8", "s32"]) => multiply::<16>(o, 2, 2),
            _ => None,
        },
        _ => None,
    }
}

fn butterfly(o: Operands) -> Option<Step> {
    let [to, in_range, value, distance, segments, members] = o.flat()?;
    Some(Box::new(move |warp, _, mask| {
        let registers = &mut warp.registers;
        let (value, distance) = (registers.read::<u32>(value), registers.read::<u32>(distance));
        if registers.read::<u32>(members) != [!0; 32] || registers.read::<u32>(segments) != [31; 32] {
            return Err("only shuffles over a whole warp are known".into());
        }
        registers.write(to, mask, &each(|lane| value[lane ^ (distance[lane] as usize % 32)]));
        registers.write(in_range, mask, &[true; 32]);
        Ok(())
    }))
}

/// Lane `8m + r` gives the address of row `r` of fragment `m`.
fn load_matrices(o: Operands, transposed: bool) -> Option<Step> {
    let (to, address) = (<[Place; 4]>::try_from(o.vector(0)?).ok()?, o.address(1)?);
    Some(Box::new(move |warp, block, mask| {
        for (to, addresses) in to.iter().zip(address.read(warp).chunks(8)) {
            let mut rows = [[0; 16]; 8];
            for (row, address) in rows.iter_mut().zip(addresses) {
                row.copy_from_slice(block.shared.read(*address, 16, SEVERAL)?);
            }
            let element = |row: usize, col: usize| u32::from(from_bytes::<u16>(&rows[row][2 * col..]));
            let fragment = match transposed {
                false => each(|lane| from_bytes(&rows[lane / 4][lane % 4 * 4..])),
                true => each(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16),
            };
            warp.registers.write(*to, mask, &fragment);
        }
        Ok(())
    }))
}

/// A fragment's elements, which are halves if a row has 8 and signed bytes if it has 16. Element `e` of lane `l` is at
/// `[e][l]`, and those that a lane does not have are zero.
#[inline(always)]
fn elements<const K: usize>(registers: &RegisterFile, place: Place) -> [Lanes<f32>; 4] {
    let (words, mut elements) = (registers.read::<u32>(place), [[0.0; 32]; 4]);
    for (index, element) in elements.iter_mut().enumerate().take(K / 4) {
        *element = match K {
            8 => each(|lane| half::to_float((words[lane] >> (16 * index)) as u16)),
            _ => each(|lane| f32::from((words[lane] >> (8 * index)) as i8)),
        };
    }
    elements
}

/// D = A * B + C. A has `tall` fragments down and `deep` across, in that order. B has `deep`, each of whose rows is
/// part of a column. In C and D, lane `4g + t` holds columns `2t` and `2t + 1` of row `g`, and then of row `g + 8`.
///
/// A sum takes its terms in the order of `elements`. Sums of bytes' products are too small to be rounded in a float.
fn multiply<const K: usize>(o: Operands, tall: usize, deep: usize) -> Option<Step> {
    let (d, a, b, c) = (o.vector(0)?, o.vector(1)?, o.vector(2)?, o.vector(3)?);
    ([&d, &a, &b, &c].map(Vec::len) == [2 * tall, tall * deep, deep, 2 * tall]).then_some(())?;
    Some(Box::new(move |warp, _, mask| {
        let (registers, mut sums) = (&mut warp.registers, [[[0.0f32; 8]; 8]; 2]);
        for (a, b) in a.chunks(tall).zip(&b) {
            let b = elements::<K>(registers, *b);
            let b: [[f32; 8]; K] = std::array::from_fn(|k| std::array::from_fn(|col| b[k / 4][4 * col + k % 4]));
            for (a, sums) in a.iter().zip(&mut sums) {
                let a = elements::<K>(registers, *a);
                for (k, b) in b.iter().enumerate() {
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let a = a[k / 4][4 * row + k % 4];
                        *sums = std::array::from_fn(|col| a.mul_add(b[col], sums[col]));
                    }
                }
            }
        }
        let mut results = [[0; 32]; 4];
        for (index, (result, c)) in results.iter_mut().zip(&c).enumerate() {
            let (c, sum) =
                (registers.read::<u32>(*c), each(|lane| sums[index / 2].as_flattened()[2 * lane + index % 2]));
            *result = match K {
                8 => each(|lane| (f32::from_bits(c[lane]) + sum[lane]).to_bits()),
                _ => each(|lane| c[lane].wrapping_add_signed(sum[lane] as i32)),
            };
        }
        d.iter().zip(&results).for_each(|(d, result)| registers.write(*d, mask, result));
        Ok(())
    }))
}
