//! The alphabet in which byte-level vocabularies are spelled: one printable character for each byte.
//!
//! Bytes that are printable in Latin-1 stand for themselves. The other 68 take U+0100 onwards, in order.

pub(super) fn letter(byte: u8) -> char {
    let displaced = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 0x21,
        0xad => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(displaced)).expect("U+0100 to U+0143 are characters")
}

pub(super) fn byte(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ 0..=0xff => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
