//! Small kernels whose results follow from the manual. Layouts are written here as the manual's formulas give them.

use super::registers::{Lanes, each};
use super::{Launch, Module};
use crate::memory::{GlobalMemory, Mapping};
use crate::{Result, half};

/// Runs a block in which each thread has its index in `%t`, and ten words in `%r0` to `%r9`, which are returned.
/// `%data` is where the thread's words are in global memory, and `tile` is 512 bytes of shared memory.
fn run(body: &str, words: &[[u32; 10]]) -> Result<Vec<[u32; 10]>> {
    let each_word =
        |line: &str| (0..10).map(|i| line.replace('I', &i.to_string()).replace('O', &(4 * i).to_string())).collect();
    let [loads, stores]: [String; 2] =
        ["ld.global.u32 %rI, [%data+O];", "st.global.u32 [%data+O], %rI;"].map(each_word);
    let module = Module::parse(
        &format!(
            ".visible .entry test(\n.param .u64 start\n)\n{{
        .reg .b32 %r<10>; .reg .b32 %t, %x; .reg .b64 %data, %rd; .reg .pred %p; .shared .align 16 .b8 tile[512];
        mov.u32 %t, %tid.x; ld.param.u64 %data, [start]; mul.wide.u32 %rd, %t, 40; add.s64 %data, %data, %rd;
        {loads} {body} {stores} ret; }}\n"
        ),
        |_| 0,
    )?;
    let mut memory = GlobalMemory::default();
    memory.0.push(Mapping::new(40 * words.len()));
    memory.0[0].copy_from_slice(&words.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    let parameters = vec![GlobalMemory::address(0).to_le_bytes().into()];
    let launch = Launch { grid: [1; 3], threads: words.len() as u32, dynamic_bytes: 0, parameters };
    module.kernels[0].run(&launch, &mut memory, 0)?;
    let words: Vec<_> = memory.0[0].as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)).collect();
    Ok(words.as_chunks().0.to_vec())
}

/// Each thread's `%r0`.
fn firsts(body: &str, threads: usize) -> Vec<u32> {
    run(body, &vec![[0; 10]; threads]).unwrap().iter().map(|words| words[0]).collect()
}

#[test]
fn arithmetic_has_the_manuals_corner_cases() {
    for (body, expected) in [
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.s32 %r0, -8, 40;", !0),
        ("shr.u32 %r0, -8, 28;", 15),
        ("rem.s32 %r0, -7, 4;", -3i32 as u32),
        ("mul.hi.s32 %r0, -1, 5;", !0),
        ("cvt.s64.s32 %rd, -2; shr.u64 %rd, %rd, 40; cvt.u32.u64 %r0, %rd;", 0xff_ffff),
        ("bfi.b32 %r0, 0xabc, -1, 4, 8;", 0xffff_fbcf),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8507;", 0xff55_8077),
        ("dp4a.s32.s32 %r0, 0x80ff0102, 0x02030405, 1000;", 1000 - 256 - 3 + 4 + 10),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("cvt.rn.f16x2.f32 %r0, 0f3F800000, 0fC0200000;", 0x3c00_c100),
        ("add.rz.f32 %r0, 0f3F800000, 0fB0000000;", 0x3f7f_ffff),
        ("max.f32 %r0, 0f7FC00000, 0f3F800000;", 0x3f80_0000),
        ("setp.ne.f32 %p, 0f7FC00000, 0f3F800000; selp.u32 %r0, 1, 2, %p;", 2),
        ("setp.leu.f32 %p, 0f7FC00000, 0f3F800000; selp.u32 %r0, 1, 2, %p;", 1),
        ("mov.u32 %r0, 7; { .reg .b32 %r0; mov.u32 %r0, 8; }", 7),
    ] {
        assert_eq!(firsts(body, 32), [expected; 32], "{body}");
    }
}

#[test]
fn lanes_that_loop_unequally_meet_again_for_a_shuffle() {
    // The loop stands after the shuffle, so the lanes that leave it first must wait there.
    let body = "bra $loop; $after: shfl.sync.bfly.b32 %r0|%p, %r1, 5, 31, -1; bra $end;
        $loop: setp.ge.u32 %p, %r2, %t; @%p bra $after; add.s32 %r2, %r2, 1; add.s32 %r1, %r1, %r2; bra $loop; $end:";
    assert_eq!(firsts(body, 32), each(|lane| (1..=lane as u32 ^ 5).sum::<u32>()));
}

#[test]
fn a_barrier_orders_warps_and_reduces_a_predicate() {
    let across =
        "mad.lo.s32 %x, %t, 4, tile; st.shared.u32 [%x], %t; bar.sync 0; xor.b32 %x, %x, 128; ld.shared.u32 %r0, [%x];";
    assert_eq!(firsts(across, 64), (0..64).map(|thread| thread ^ 32).collect::<Vec<_>>());
    for (thread, expected) in [(40, 1), (64, 0)] {
        let body = format!("setp.eq.s32 %p, %t, {thread}; bar.red.or.pred %p, 0, %p; selp.u32 %r0, 1, 0, %p;");
        assert_eq!(firsts(&body, 64), [expected; 64]);
    }
}

#[test]
fn a_copy_arrives_only_when_it_is_waited_for() {
    let body = "and.b64 %rd, %data, -4096; mad.lo.s32 %x, %t, 16, tile; cp.async.cg.shared.global [%x], [%rd], 16, 4;
        ld.shared.u32 %r0, [%x]; cp.async.wait_all; ld.shared.v2.u32 {%r1, %r2}, [%x];";
    assert_eq!(run(body, &[[9; 10]; 32]).unwrap()[3][..3], [!0, 9, 0]);
}

#[test]
fn ldmatrix_hands_out_rows_or_columns() {
    let half = |row: usize, col: usize| (100 * row + col) as u32;
    let rows: Lanes<[u32; 10]> = each(|row| std::array::from_fn(|at| half(row, 2 * at) | half(row, 2 * at + 1) << 16));
    for trans in ["", ".trans"] {
        let body = format!(
            "mad.lo.s32 %x, %t, 16, tile; st.shared.v4.u32 [%x], {{%r0, %r1, %r2, %r3}}; bar.sync 0;
            ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {{%r0, %r1, %r2, %r3}}, [%x];"
        );
        // Lane 13 is the second thread of group 3, and this is the third matrix.
        let pair = if trans.is_empty() { [half(19, 2), half(19, 3)] } else { [half(18, 3), half(19, 3)] };
        assert_eq!(run(&body, &rows).unwrap()[13][2], pair[0] | pair[1] << 16);
    }
}

#[test]
fn mma_multiplies_the_matrices_that_its_fragments_describe() {
    /// From the group, the thread in it and the element's index to its row and column.
    type Layout = fn(usize, usize, usize) -> (usize, usize);
    let halves: [Layout; 2] = [
        |g, t, i| (if i < 2 || (4..6).contains(&i) { g } else { g + 8 }, t * 2 + (i & 1) + if i < 4 { 0 } else { 8 }),
        |g, t, i| (t * 2 + (i & 1) + if i < 2 { 0 } else { 8 }, g),
    ];
    let bytes: [Layout; 2] = [
        |g, t, i| (if i < 4 || (8..12).contains(&i) { g } else { g + 8 }, t * 4 + (i & 3) + if i < 8 { 0 } else { 16 }),
        |g, t, i| (t * 4 + (i & 3) + if i < 4 { 0 } else { 16 }, g),
    ];
    let a = |(row, k): (usize, usize)| ((row * 37 + k * k * 11) % 255) as i32 - 127;
    let b = |(k, col): (usize, usize)| ((k * 53 + col * col * 7) % 251) as i32 - 128;
    let (four, two) = ("{%r0, %r1, %r2, %r3}", "{%r0, %r1}");
    for (m, k, kinds, sums, factors) in [
        (16, 8, "f32.f16.f16.f32", four, "{%r4, %r5}, {%r8}"),
        (16, 16, "f32.f16.f16.f32", four, "{%r4, %r5, %r6, %r7}, {%r8, %r9}"),
        (8, 16, "s32.s8.s8.s32", two, "{%r4}, {%r8}"),
        (16, 16, "s32.s8.s8.s32", four, "{%r4, %r5}, {%r8}"),
        (16, 32, "s32.s8.s8.s32", four, "{%r4, %r5, %r6, %r7}, {%r8, %r9}"),
    ] {
        let floats = kinds.starts_with('f');
        let ([in_a, in_b], count) = if floats { (halves, 2) } else { (bytes, 4) };
        let bits = |value: i32| if floats { half::from_float(value as f32).into() } else { u32::from(value as u8) };
        let pack = |word: usize, element: &dyn Fn(usize) -> i32| {
            (0..count).fold(0, |packed, i| packed | bits(element(word * count + i)) << (32 / count * i))
        };
        let sum = |value: i32| if floats { (value as f32).to_bits() } else { value as u32 };
        let words = each(|lane| {
            std::array::from_fn(|word| match word {
                0..4 => sum((lane + word) as i32),
                4..8 => pack(word - 4, &|i| a(in_a(lane / 4, lane % 4, i))),
                _ => pack(word - 8, &|i| b(in_b(lane / 4, lane % 4, i))),
            })
        });
        let found =
            run(&format!("mma.sync.aligned.m{m}n8k{k}.row.col.{kinds} {sums}, {factors}, {sums};"), &words).unwrap();
        for (lane, i) in (0..32).flat_map(|lane| (0..m / 4).map(move |i| (lane, i))) {
            let (row, col) = (lane / 4 + if i < 2 { 0 } else { 8 }, lane % 4 * 2 + (i & 1));
            let product: i32 = (0..k).map(|k| a((row, k)) * b((k, col))).sum();
            assert_eq!(found[lane][i], sum(product + (lane + i) as i32), "m{m}n8k{k} {kinds}");
        }
    }
}

#[test]
fn what_a_card_might_let_pass_is_a_fault() {
    for (body, phrase) in [
        ("ld.global.u32 %r0, [%data+40];", "warp 1, at `ld.global.u32 %r0, [%data+40]`: an access of 4 bytes"),
        ("ld.shared.u32 %r0, [tile+512];", "out of bounds"),
        ("ld.global.v2.u32 {%r0, %r1}, [%data+4];", "misaligned"),
        ("st.shared.u32 [tile], %t;", "a race"),
        ("mad.lo.s32 %x, %t, 4, tile; st.shared.u32 [%x], %t; ld.shared.u32 %r0, [tile];", "reads what another wrote"),
        ("ld.shared.u32 %r0, [tile]; mad.lo.s32 %x, %t, 4, tile; st.shared.u32 [%x], %t;", "writes what another read"),
        (
            "setp.lt.u32 %p, %t, 4; @%p bra $end; shfl.sync.bfly.b32 %r0|%p, %t, 1, 31, -1; $end:",
            "only the lanes 0xfffffff0",
        ),
        ("setp.lt.u32 %p, %t, 4; @%p bra $other; bar.sync 0; $other: bar.sync 0;", "only the lanes"),
        ("sin.approx.f32 %r0, %r0;", "unknown instruction: sin.approx.f32"),
    ] {
        let message = run(body, &[[0; 10]; 64]).expect_err(body);
        assert!(message.contains(phrase), "{body}: {message}");
    }
}
