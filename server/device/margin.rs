//! How much of a card is left free. A desktop's use of it grows with every window that opens, and a card that runs out
//! fails the next graph or cuBLAS call, or the desktop.

use std::fmt;

use bytesize::ByteSize;

/// For graphs and cuBLAS kernels that the warm-up did not call for.
const LEAST_BYTES: u64 = 96 << 20;
/// The same, and a dozen surfaces of 32 MiB, each the size of a 4K screen.
const DISPLAY_BYTES: u64 = 512 << 20;
const MOST_BYTES: u64 = 1 << 30;

/// The signs that a card is not candor's alone.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Margin {
    pub drives_display: bool,
    /// What other programs held when the card was found. They are given room to grow by half.
    pub others_bytes: u64,
}

impl Margin {
    /// It has no steps, and never grows as other programs let go of memory, so neither does the window shrink.
    pub(super) fn bytes(self) -> u64 {
        let least = if self.drives_display { DISPLAY_BYTES } else { LEAST_BYTES };
        (least + self.others_bytes / 2).min(MOST_BYTES)
    }
}

impl fmt::Display for Margin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [margin, others] = [self.bytes(), self.others_bytes].map(|bytes| ByteSize(bytes).display().iec());
        write!(f, "a margin of {margin} stays free")?;
        match (self.drives_display, self.others_bytes) {
            (false, 0) => Ok(()),
            (true, 0) => write!(f, ", because it drives a display"),
            (false, _) => write!(f, ", because other programs hold about {others}"),
            (true, _) => write!(f, ", because it drives a display and other programs hold about {others}"),
        }
    }
}

#[test]
fn the_margin_grows_with_each_sign_of_a_desktop() {
    let margin = |drives_display, mib: u64| Margin { drives_display, others_bytes: mib << 20 };
    let sizes = [(false, 0), (false, 400), (true, 0), (true, 400), (false, 9000), (true, 9000)];
    assert_eq!(sizes.map(|(display, mib)| margin(display, mib).bytes() >> 20), [96, 296, 512, 712, 1024, 1024]);
    assert_eq!(margin(true, 0).to_string(), "a margin of 512.0 MiB stays free, because it drives a display");
}
