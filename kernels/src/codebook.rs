//! The codebooks of the IQ1, IQ2 and IQ3 formats, which `codebooks/generate.py` takes from the `gguf` package.
//!
//! A file has sixteen levels, a signed byte each, and then its entries, 32 bits each. An entry has the levels of four or
//! eight weights as nibbles: weight `j` is the low nibble of byte `j`, and weight `4 + j` the high one. A nibble's top bit
//! is left clear for a block's flag, which negates the weight or, in IQ1, shifts it.

use crate::Format;

#[derive(Clone, Copy)]
pub(crate) struct Codebook {
    pub levels: [i8; 16],
    /// Their number is a power of two.
    pub entries: &'static [[u8; 4]],
}

impl Codebook {
    /// # Panics
    /// If the format has none.
    pub const fn of(format: Format) -> Codebook {
        let file: &[u8] = match format {
            Format::IQ1_S | Format::IQ1_M => include_bytes!("../codebooks/IQ1_S.bin"),
            Format::IQ2_XXS => include_bytes!("../codebooks/IQ2_XXS.bin"),
            Format::IQ2_XS => include_bytes!("../codebooks/IQ2_XS.bin"),
            Format::IQ2_S => include_bytes!("../codebooks/IQ2_S.bin"),
            Format::IQ3_XXS => include_bytes!("../codebooks/IQ3_XXS.bin"),
            Format::IQ3_S => include_bytes!("../codebooks/IQ3_S.bin"),
            _ => panic!("the format has no codebook"),
        };
        let (mut levels, mut at) = ([0; 16], 0);
        while at < levels.len() {
            levels[at] = file[at] as i8;
            at += 1;
        }
        Codebook { levels, entries: file.split_at(at).1.as_chunks().0 }
    }

    /// Weight `nth` of an entry.
    pub fn level(self, entry: usize, nth: usize, flag: u8) -> f32 {
        self.levels[usize::from(self.entries[entry][nth % 4] >> (nth / 4 * 4) & 7 | flag << 3)].into()
    }
}
