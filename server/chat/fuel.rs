//! How many steps a rendering may take: in proportion to its input, and far above what published templates need.

const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_ITEM: u64 = 20_000;
const FUEL_PER_BYTE: u64 = 4;
/// Some templates look through all the messages for each one. That is allowed for, up to a number of them.
const FUEL_PER_PAIR: u64 = 16;
const MOST_PAIRED_ITEMS: u64 = 12_000;
/// Enough for a template that does not.
const QUICK_FUEL_PER_ITEM: u64 = 400;

#[derive(Clone, Copy)]
pub(super) enum Fuel {
    Quick,
    Full,
}

impl Fuel {
    /// `items` are messages and tools.
    pub(super) fn amount(self, items: u64, bytes: u64) -> u64 {
        let for_items = match self {
            Fuel::Quick => QUICK_FUEL_PER_ITEM * items,
            Fuel::Full => FUEL_PER_ITEM * items + FUEL_PER_PAIR * items.min(MOST_PAIRED_ITEMS).pow(2),
        };
        BASE_FUEL + for_items + FUEL_PER_BYTE * bytes
    }
}
