//! The plain decoders, against an independent implementation and against blocks written out from the definitions.

use candle_core::Device;
use candle_core::quantized::GgmlDType;
use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candor_kernels::{Format, SynthRng};

fn decoded(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut weights = vec![0.0; bytes.len() / format.block_bytes() * format.block_weights()];
    format.decode(bytes, &mut weights);
    weights
}

#[test]
fn decoders_agree_with_candle() {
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

#[test]
fn the_formats_that_candle_lacks() {
    let (two, codes) = ([0x00, 0x40], [[0xf0, 0x87].as_slice(), &[0; 14]].concat());
    let corners = |weights: &[f32]| [weights[0], weights[1], weights[16], weights[17]];
    assert_eq!(corners(&decoded(Format::MXFP4, &[&[128], &codes[..]].concat())), [0.0, 12.0, -12.0, 0.0]);
    assert_eq!(corners(&decoded(Format::IQ4_NL, &[&two, &codes[..]].concat())), [-254.0, -20.0, 226.0, 2.0]);
    // The groups' scales are 0x21 - 32 and 0x1f - 32.
    let weights = decoded(Format::IQ4_XS, &[&two, &[0b0110, 0, 0xf1, 0, 0, 0][..], &codes.repeat(8)].concat());
    assert_eq!(corners(&weights), [-254.0, -20.0, 226.0, 2.0]);
    assert_eq!(corners(&weights[32..]), [254.0, 20.0, -226.0, -2.0]);
}
