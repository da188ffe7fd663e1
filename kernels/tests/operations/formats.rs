//! The plain decoders, against two independent implementations.

use candor_kernels::Format;

fn decoded(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut weights = vec![0.0; bytes.len() / format.block_bytes() * format.block_weights()];
    format.decode(bytes, &mut weights);
    weights
}

#[test]
#[cfg(target_arch = "x86_64")]
fn decoders_agree_with_candle() {
    use candle_core::Device;
    use candle_core::quantized::GgmlDType;
    use candle_core::quantized::ggml_file::qtensor_from_ggml;
    use candor_kernels::SynthRng;

    macro_rules! pairs {
        ($($ours:ident $theirs:ident),*) => { [$((Format::$ours, GgmlDType::$theirs)),*] };
    }
    let small = pairs!(F32 F32, F16 F16, BF16 BF16, Q8_0 Q8_0, Q4_0 Q4_0, Q4_1 Q4_1, Q5_0 Q5_0, Q5_1 Q5_1);
    for (format, theirs) in small.into_iter().chain(pairs!(Q2_K Q2K, Q3_K Q3K, Q4_K Q4K, Q5_K Q5K, Q6_K Q6K)) {
        let bytes = SynthRng(1).blocks(format, 1024, 1.0);
        let tensor = qtensor_from_ggml(theirs, &bytes, vec![1024], &Device::Cpu).unwrap();
        let expected: Vec<f32> = tensor.dequantize(&Device::Cpu).unwrap().to_vec1().unwrap();
        assert!(decoded(format, &bytes).iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{format:?}");
    }
}

/// `codebooks/generate.py` makes the digests from the same noise.
#[test]
fn decoders_agree_with_the_gguf_package_on_random_blocks() {
    const BLOCKS: usize = 256;
    let noise = |at: usize| {
        let mixed = (at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8
    };
    let numbers = include_bytes!("digests.bin").as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    let numbers: Vec<_> = numbers.collect();
    for &format in Format::ALL.iter().filter(|format| format.block_weights() > 1) {
        let expected = numbers.chunks(1 + BLOCKS).find(|list| list[0] == format as u32 as f32).unwrap();
        let weights = decoded(format, &(0..BLOCKS * format.block_bytes()).map(noise).collect::<Vec<_>>());
        let blocks = weights.chunks(format.block_weights()).zip(&expected[1..]);
        let finite: Vec<_> = blocks.filter(|(_, digest)| digest.is_finite()).collect();
        assert!(finite.len() > 200, "{format:?}");
        for (block, digest) in finite {
            let terms = || block.iter().zip(1..).map(|(weight, nth)| f64::from(*weight) * f64::from(nth).sqrt());
            let (sum, size) = (terms().sum::<f64>(), terms().map(f64::abs).sum::<f64>());
            assert!((sum - f64::from(*digest)).abs() <= 3e-7 * size + 1e-40, "{format:?}: {sum} is not {digest}");
        }
    }
}
